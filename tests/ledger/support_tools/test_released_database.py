"""Search, resending and the audit log on a database that version 0.1.0 wrote."""

import json

from tests.audit.support import get_changes, wait_for_entries
from tests.chaos import sample
from tests.support.stack import create_database, run_stack


async def test_old_recipients_are_found_and_old_definitions_are_audited_by_field(postgres):
    snapshot = json.loads((sample.SAMPLES_DIRECTORY / "0.1.0.json").read_text())
    url = await create_database(postgres)
    await sample.restore_sample(url, snapshot["tables"])

    async with run_stack(postgres, database_url=url) as stack:
        api = stack.admin.with_key(snapshot["key"])
        for query in {"q": "AN"}, {"q": "0123"}, {"email": "Ana@example.test"}, {"phone": "+442079460123"}:
            assert [item["id"] for item in (await api.get("/v1/recipients", **query))["items"]] == ["ana"]

        [message] = await api.wait_for_messages(1, "retrying")
        assert message["address"] is None
        await api.post(f"/v1/messages/{message['id']}/resend", status=409)

        for path in "/v1/templates/later", "/v1/workflows/later":
            stored = await api.request("GET", path)
            headers = {"If-Match": stored.headers["ETag"]}
            saved = await api.request("PUT", path, headers, json=stored.json())
            assert (saved.status_code, saved.headers["ETag"]) == (200, stored.headers["ETag"])
        changed = await api.request("PUT", path, headers, json=stored.json() | {"keep_content": True})
        assert changed.is_success
        [entry] = await wait_for_entries(api, 1)
        assert list(get_changes(entry)) == ["keep_content"]
