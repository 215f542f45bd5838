import asyncio
import csv
import io
from datetime import UTC, datetime, timedelta

import pytest

from tests.audit.support import get_changes, wait_for_entries
from tests.operator.stored_data import find_tables_containing, run_cleanups, wait_for_tables
from tocsin import AsyncClient
from tocsin.errors import PreconditionFailed
from tocsin_events import ids
from tocsin_events.audit import ChangeRecorded
from tocsin_events.control import AddressReport, ProfileChange


@pytest.fixture
async def client(api):
    async with AsyncClient(api.stack.settings.public_url, api.key) as client:
        yield client


async def create_token_client(api, recipient, **claims):
    return api.with_key((await api.post("/v1/tokens", {"recipient": recipient, **claims}))["token"])


async def test_entry_names_who_changed_what_and_when(api_on_each_bus):
    api = api_on_each_bus
    await api.put("/v1/templates/welcome", {"channels": {"sms": {"text": "Hello"}}})
    started_at = datetime.now(UTC)
    await api.put("/v1/templates/welcome", {"channels": {"sms": {"text": "Hi"}}})
    await api.put("/v1/templates/welcome", {"channels": {"sms": {"text": "{{"}}}, status=400)
    finished_at = datetime.now(UTC)
    _, entry = await wait_for_entries(api, 2)
    assert started_at <= datetime.fromisoformat(entry["at"]) <= finished_at
    assert (entry["actor"], entry["action"]) == (f"key:{api.tenant}", "update")
    assert entry["changes"] == [{"path": "channels.sms.text", "before": "Hello", "after": "Hi"}]
    assert (await (await api.stack.create_tenant()).get("/v1/audit"))["items"] == []


async def test_rolled_back_and_redelivered_changes_add_no_entry(api):
    await api.put("/v1/pauses/all", {})
    [event] = await api.wait_for_events(ChangeRecorded)
    assert (await api.request("DELETE", "/v1/pauses/all", {"If-Match": '"stale"'})).status_code == 412
    await api.stack.emit(event)
    await api.delete("/v1/pauses/all")
    assert [entry["action"] for entry in await wait_for_entries(api, 2)] == ["create", "resume"]


async def test_filters_and_pages(api, client):
    for recipient in "ana", "anabel":
        await api.create_recipient(recipient)
        await api.put(f"/v1/recipients/{recipient}/preferences", {"channels": {"sms": False}})
    ana = await create_token_client(api, "ana", workspace="north")
    await ana.patch("/v1/recipients/ana/preferences", {"channels": {"push": False}}, workspace="north")
    await ana.put("/v1/recipients/ana/mutes/thread", None)
    await api.put("/v1/categories/news", {})
    entries = await wait_for_entries(api, 5)

    async def list_indexes(**filters):
        all_ids = [entry["id"] for entry in entries]
        return [all_ids.index(entry.id) async for entry in client.audit.list(**filters)]

    assert await list_indexes() == [4, 3, 2, 1, 0]
    assert await list_indexes(resource="recipients") == [3, 2, 1, 0]
    assert await list_indexes(resource="recipients/ana") == [3, 2, 0]
    assert await list_indexes(resource="recipients/ana/preferences") == [2, 0]
    assert await list_indexes(resource="recipients/ana/preferences/north") == [2]
    assert await list_indexes(resource="recipients/ana/pref") == []
    assert await list_indexes(actor="recipient:ana") == [3, 2]
    assert await list_indexes(since=entries[1]["at"], until=entries[3]["at"]) == [2, 1]
    first_page = await api.get("/v1/audit", limit=3)
    assert (await api.get("/v1/audit", cursor=first_page["next"]))["items"] == entries[1::-1]
    assert "RFC 3339" in (await api.get("/v1/audit/export", since="yesterday", status=400))["detail"]
    await ana.get("/v1/audit", status=403)


async def test_provider_reports_and_source_rules_are_recorded(api):
    def build_report(report_type):
        fields = {
            "channel": "sms",
            "address": "+442079460123",
            "sender": "+15005550006",
            "provider": "twilio",
        }
        at = ids.get_current_timestamp()
        return AddressReport(
            tenant=api.tenant, id=ids.generate_id(), report_type=report_type, at=at, **fields
        )

    await api.stack.emit(build_report("opt_out"), build_report("opt_out"), build_report("opt_in"))
    stop, start = await wait_for_entries(api, 2, actor="provider:twilio")
    assert (stop["action"], start["action"], stop["resource"]) == ("create", "delete", start["resource"])
    assert get_changes(stop)["address"] == (None, "+44***123")

    await api.stack.emit(
        ProfileChange(tenant=api.tenant, id=ids.generate_id(), recipient="ana", action="erase", changed_at=0)
    )
    [entry] = await wait_for_entries(api, 1, actor="source")
    assert (entry["action"], entry["resource"]) == ("erase", "recipients")


async def test_erasure_removes_the_recipient_from_the_log_even_if_entries_arrive_later(api):
    await api.create_recipient("xv-erin", email="erin@xv-erin.test")
    erin = await create_token_client(api, "xv-erin", workspace="north", manage_workspace=True)
    await erin.patch("/v1/recipients/xv-erin/preferences", {"channels": {"sms": False}})
    await erin.patch("/v1/workspaces/north/preferences", {"channels": {"sms": False}})
    rows = [{"id": id, "marketing": {"email": True}} for id in ("xv-erin", "ben")]
    await api.post("/v1/recipients", {"recipients": rows})
    lifted = await api.post("/v1/suppressions", {"channel": "email", "address": "erin@xv-erin.test"})
    await api.delete(f"/v1/suppressions/{lifted['id']}")
    assert "e***@xv-erin.test" in str(await wait_for_entries(api, 6))
    export = await api.get("/v1/exports/xv-erin")
    assert [entry["resource"] for entry in export["audit"]] == [
        "recipients/xv-erin/preferences",
        "recipients/xv-erin/preferences",
        "workspaces/north/preferences",
    ]
    events = await api.wait_for_events(ChangeRecorded, 5)

    await api.delete("/v1/recipients/xv-erin")
    await wait_for_tables(api.stack, ["xv-erin"], lambda tables: not tables)
    entries = await wait_for_entries(api, 5)
    assert [entry["action"] for entry in entries] == ["update", "update", "create", "delete", "erase"]
    assert entries[0]["actor"] == "recipient"

    sql = "DELETE FROM audit_entries WHERE tenant = $1 AND action <> 'erase'"
    await api.stack.runtimes["ledger"].db.execute(sql, api.tenant)
    await api.stack.emit(*events)
    assert await wait_for_entries(api, 5) == entries


async def test_choices_of_an_erased_recipient_are_rejected_until_they_have_a_profile(api):
    path, choice = "/v1/recipients/xv-gone", {"channels": {"sms": False}}
    await api.put(f"{path}/preferences", choice)
    await api.delete(path)
    await wait_for_tables(api.stack, ["xv-gone"], lambda tables: not tables)
    assert "was erased" in (await api.patch(f"{path}/preferences", choice, status=404))["detail"]
    await api.delete(f"{path}/preferences", status=404)
    await api.put(f"{path}/mutes/thread", None, status=404)
    assert not await find_tables_containing(api.stack, "xv-gone")
    await api.create_recipient("xv-gone")
    await api.put(f"{path}/preferences", choice)
    await api.delete(path)


async def test_entries_expire_after_the_audit_retention_only(api):
    def build_event(tenant, age_days):
        timestamp = ids.get_current_timestamp() - timedelta(days=age_days) // timedelta(microseconds=1)
        fields = {"actor": "admin", "action": "update", "resource": f"ages/{age_days}"}
        return ChangeRecorded(tenant=tenant, id=ids.build_min_id(timestamp), **fields)

    await api.patch("/v1/settings", {"retention": "1h"})
    tenants = [api, await api.stack.create_tenant()]
    await api.stack.emit(*(build_event(each.tenant, days) for each in tenants for days in (401, 399)))
    for each in tenants:
        await wait_for_entries(each, 1, resource="ages/399")
    api.stack.advance_clock("30d")
    await run_cleanups(api.stack)
    for each in tenants:
        assert (await wait_for_entries(each, 1, resource="ages"))[0]["resource"] == "ages/399"


async def test_csv_export_has_every_page_and_no_formula(api):
    rows = [{"id": f"r{index}", "marketing": {"email": True}} for index in range(450)]
    await api.post("/v1/recipients", {"recipients": rows})
    await api.put("/v1/categories/news", {"title": "=1+1", "description": 'Grüße;\n"@a"'})
    await wait_for_entries(api, 451)
    response = await api.request("GET", "/v1/audit/export")
    assert response.content.startswith("\N{BYTE ORDER MARK}".encode())
    exported = list(csv.DictReader(io.StringIO(response.content.decode("utf-8-sig"), newline="")))
    values = {row["path"]: row["after"] for row in exported if row["resource"] == "categories/news"}
    assert (values["title"], values["description"]) == ("'=1+1", 'Grüße;\n"@a"')
    assert sorted(row["resource"] for row in exported if row["path"] == "marketing.email") == sorted(
        f"recipients/{row['id']}/preferences" for row in rows
    )


async def test_only_one_of_concurrent_saves_with_the_same_etag_succeeds(api):
    async def count_successes(path, headers, build_body):
        responses = await asyncio.gather(
            *(api.request("PUT", path, headers, json=build_body(f"text {index}")) for index in range(6))
        )
        assert {response.status_code for response in responses} == {200, 412}, path
        return sum(response.is_success for response in responses)

    for path, build_body in {
        "/v1/templates/race": lambda text: {"channels": {"sms": {"text": text}}},
        "/v1/workflows/race": lambda text: {"steps": [{"channel": "sms", "if": repr(text)}]},
        "/v1/providers/race": lambda text: {
            "channel": "console",
            "type": "console",
            "priority": int(text[-1]),
        },
        "/v1/categories/race": lambda text: {"title": text},
        "/v1/segments/race": lambda text: {"filter": f"recipient.name == {text!r}"},
        "/v1/campaigns/race": lambda text: {"workflow": "race", "segment": "race", "data": {"text": text}},
    }.items():
        assert await count_successes(path, {"If-None-Match": "*"}, build_body) == 1
        etag = (await api.request("PUT", path, json=build_body("text 9"))).headers["ETag"]
        assert await count_successes(path, {"If-Match": f"W/{etag}"}, build_body) == 1


async def test_client_reports_why_a_precondition_failed(client):
    await client.categories.put("news", {"title": "News"}, if_none_match="*")
    with pytest.raises(PreconditionFailed, match="already exists"):
        await client.categories.put("news", {}, if_none_match="*")
    category, etag = await client.categories.get_with_etag("news")
    await client.categories.put("news", category.model_copy(update={"title": "Updates"}), if_match=etag)
    with pytest.raises(PreconditionFailed, match="was changed after you read it"):
        await client.categories.delete("news", if_match=etag)
    await client.categories.delete("news")
    with pytest.raises(PreconditionFailed, match="was deleted"):
        await client.categories.put("news", category, if_match=etag)

    _, etag = await client.settings.get_with_etag()
    await client.settings.update({"digest_day": "tue"}, if_match=etag)
    with pytest.raises(PreconditionFailed):
        await client.settings.put({}, if_match=etag)


async def test_etag_of_equal_resources_differs_between_tenants(api):
    other = await api.stack.create_tenant()
    responses = [await each.request("GET", "/v1/settings") for each in (api, other)]
    assert responses[0].headers["ETag"] != responses[1].headers["ETag"]
