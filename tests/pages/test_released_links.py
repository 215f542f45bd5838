"""The links in email that version 0.1.0 sent."""

from tests.support.stack import TenantApi

TENANT = "released-links"
# Signed by version 0.1.0 with the tests' secret key, for ana, the workspace north and the category deals.
TOKEN = "WyJyZWxlYXNlZC1saW5rcyIsImFuYSIsIm5vcnRoIiwiZGVhbHMiLGZhbHNlXQFkG_37bVMAbK_xmuPWdUA6V5"


async def test_links_of_version_0_1_0_open_the_pages_and_unsubscribe(stack):
    api = TenantApi(stack, TENANT, stack.keys.issue_api_key(TENANT, TENANT, ["manage"]))
    await api.create_recipient()
    await api.create_workflow("deals", "email")
    explain_body = {"workflow": "deals", "to": "ana", "workspace": "north"}
    assert (await api.post("/v1/explain", explain_body))["steps"][0]["decision"] == "send"

    assert "Deals by Email" in (await stack.http.get(f"/preferences/{TOKEN}")).text
    assert (
        "Email about Deals" in (await stack.http.get(f"/v1/unsubscribe/{TOKEN}", follow_redirects=True)).text
    )
    await stack.http.post(f"/v1/unsubscribe/{TOKEN}", data={"List-Unsubscribe": "One-Click"})
    assert (await api.post("/v1/explain", explain_body))["steps"][0]["reason"] == "preference"
