"""The version history of workflows, templates and layouts."""

import pytest

from tocsin.diff import list_changes

BODIES = {
    "workflows": {"steps": [{"channel": "sms"}]},
    "templates": {"channels": {"sms": {"text": "Hi"}}},
    "layouts": {"text": "Hi"},
}
for_each_collection = pytest.mark.parametrize("collection", BODIES)


async def save_versions(api, collection, *descriptions):
    path = f"/v1/{collection}/note"
    for description in descriptions:
        await api.put(path, BODIES[collection] | {"description": description})
    return path


@for_each_collection
async def test_versions_are_listed_compared_and_restored(api, collection):
    path = await save_versions(api, collection, "one", "two", "two", "three")
    first_page = await api.get(f"{path}/versions", limit=2)
    second_page = await api.get(f"{path}/versions", cursor=first_page["next"])
    assert [item["version"] for item in first_page["items"] + second_page["items"]] == [3, 2, 1]
    assert first_page["items"][0]["actor"] == f"key:{api.tenant}" and first_page["items"][0]["created_at"]

    [change] = (await api.get(f"{path}/diff"))["changes"]
    assert (change["path"], change["before"], change["after"]) == ("description", "two", "three")
    assert (await api.get(f"{path}/diff", **{"from": 3, "to": 1}))["changes"][0]["after"] == "one"

    restored = await api.post(f"{path}/rollback", {"version": 1})
    assert restored == await api.get(path) == await api.get(path, version=1) | {"version": 4}
    assert (await api.post(f"{path}/rollback", {"version": 1}))["version"] == 4
    assert (await api.get(f"{path}/versions"))["items"][0]["restored_from"] == 1
    assert (await api.put(path, await api.get(path, version=2)))["description"] == "two"


@for_each_collection
async def test_deleted_definition_is_restored(api, collection):
    path = await save_versions(api, collection, "one")
    await api.delete(path)
    assert [item["deleted"] for item in (await api.get(f"{path}/versions"))["items"]] == [True, False]
    assert {change["action"] for change in (await api.get(f"{path}/diff"))["changes"]} == {"removed"}
    assert "deletion" in (await api.post(f"{path}/rollback", {"version": 2}, status=404))["detail"]
    assert (await api.post(f"{path}/rollback", {"version": 1}))["version"] == 3


@for_each_collection
async def test_history_is_private_and_rollback_is_guarded(api, collection):
    path = await save_versions(api, collection, "one")
    etag = (await api.request("GET", path)).headers["ETag"]
    await save_versions(api, collection, "two", "three")
    stale = await api.request("POST", f"{path}/rollback", {"If-Match": etag}, json={"version": 2})
    assert stale.status_code == 412
    await api.get(f"{path}/versions", cursor="eA", status=400)
    await api.get(f"{path}/diff", to=9, status=404)

    reader = api.with_key(api.stack.keys.issue_api_key("reader", api.tenant, ["read"]))
    await reader.get(f"{path}/diff")
    await reader.post(f"{path}/rollback", {"version": 1}, status=403)
    other = await api.stack.create_tenant()
    for suffix in "/versions", "/diff", "?version=1":
        await other.get(path + suffix, status=404)
    await other.post(f"{path}/rollback", {"version": 1}, status=404)


async def test_rollback_applies_to_the_next_message(api):
    await api.create_recipient()
    await api.create_workflow("note", "sms")
    await api.put("/v1/templates/note", {"channels": {"email": {"subject": "Other", "text": "Other"}}})
    await api.put("/v1/workflows/note", {"steps": [{"channel": "email"}]})
    for collection in "templates", "workflows":
        await api.post(f"/v1/{collection}/note/rollback", {"version": 1})
    await api.trigger("note")
    await api.wait_for_messages(1, "sent")
    assert [(item["channel"], item["content"]["text"]) for item in await api.list_sandbox_items()] == [
        ("sms", "Hello")
    ]


async def test_rollback_to_a_template_whose_layout_is_gone_is_rejected(api):
    await api.put("/v1/layouts/footer", {"text": "Bye"})
    await api.put("/v1/templates/note", {"channels": {"sms": {"text": '{% include "footer" %}'}}})
    await api.put("/v1/templates/note", BODIES["templates"])
    await api.delete("/v1/layouts/footer")
    assert "footer" in (await api.post("/v1/templates/note/rollback", {"version": 1}, status=400))["detail"]


async def test_built_in_template_has_no_versions(api):
    assert await api.get("/v1/templates/welcome/versions") == {"items": [], "next": None}


async def test_replacing_true_with_1_is_a_new_version(api):
    saved = [
        await api.put("/v1/workflows/w", BODIES["workflows"] | {"data_schema": {"const": value}})
        for value in (True, 1)
    ]
    assert [workflow["version"] for workflow in saved] == [1, 2]


def test_long_text_gets_one_hunk():
    lines = [str(number) for number in range(5000)]
    [change] = list_changes(
        {"text": "\n".join(lines)}, {"text": "\n".join([*lines[:10], "new", *lines[12:]])}
    )
    assert change.patch == "@@ -11,2 +11,1 @@\n-10\n-11\n+new"
