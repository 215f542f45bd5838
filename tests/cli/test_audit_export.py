from pathlib import Path

from tests.audit.support import wait_for_entries


async def test_export_matches_the_api(api, run_cli):
    await api.put("/v1/categories/news", {"title": "=1+1"})
    await api.patch("/v1/settings", {"digest_day": "tue"})
    await wait_for_entries(api, 2)
    result = await run_cli("export", "audit", "--resource", "categories", "-o", "audit.csv")
    assert "Exported 1 change." in result.output
    response = await api.request("GET", "/v1/audit/export", params={"resource": "categories"})
    assert Path("audit.csv").read_bytes() == response.content
    assert b'"title","","\'=1+1"' in response.content
