"""The server's part of form handling: duplicates, errors and unknown paths."""

import asyncio

import pytest

from tests.admin.member_sessions import find_form, list_forms, open_session, submit_form
from tocsin_admin.console.submissions import delete_expired_submissions
from tocsin_runtime.security.tokens import Credential


@pytest.fixture
async def browser(api):
    await api.stack.admin.put(f"/v1/tenants/{api.tenant}", {})
    async with open_session(api, Credential("admin")) as browser:
        yield browser


async def count_keys(api):
    return len((await api.stack.admin.get("/v1/keys", tenant=api.tenant))["items"])


async def test_concurrent_and_later_duplicates_act_once(api, browser):
    form = await find_form(browser, "/console/keys", "/console/keys")
    responses = await asyncio.gather(*(submit_form(browser, form, scopes="read") for _ in range(4)))
    assert (
        len({(response.headers["location"], response.headers["set-cookie"]) for response in responses}) == 1
    )
    assert "Copy this key" in (await browser.get("/console/keys")).text

    runtime = api.stack.runtimes["admin"]
    async with runtime.transaction() as tx:
        await tx.execute("UPDATE form_submissions SET submitted_at = submitted_at - interval '1 hour'")
        await delete_expired_submissions(tx)
        assert not await tx.fetch("SELECT FROM form_submissions WHERE encrypted_headers IS NOT NULL")
    page = (await browser.get((await submit_form(browser, form, scopes="read")).headers["location"])).text
    assert "already submitted" in page
    assert "Copy this key" not in page
    assert await count_keys(api) == 1


async def test_other_values_or_a_newly_loaded_form_act_again(api, browser):
    form = await find_form(browser, "/console/keys", "/console/keys")
    await submit_form(browser, form, scopes="read")
    await submit_form(browser, form, scopes="trigger")
    await submit_form(browser, await find_form(browser, "/console/keys", "/console/keys"), scopes="read")
    assert await count_keys(api) == 3


async def test_rejected_submission_shows_its_form_and_can_be_repeated(api, browser):
    body = {"tenant": api.tenant, "group": "team", "role": "viewer"}
    await api.stack.admin.put("/v1/members/team", body)
    form = await find_form(browser, "/console/members", "/console/members")
    response = await submit_form(browser, form, group="team", role="editor")
    assert response.status_code == 409
    assert 'aria-invalid="true" type="text" value="team"' in response.text
    assert '<option value="editor" selected>' in response.text
    await api.stack.admin.delete("/v1/members/team", tenant=api.tenant)
    assert (await submit_form(browser, form, group="team", role="editor")).status_code == 303


async def test_failed_action_does_not_clear_the_checkboxes_of_another_form(api, browser):
    form = await find_form(browser, "/console/keys", "/console/keys")
    fields = {name: value for name, value in form.fields.items() if name != "_checkbox_group"}
    response = await browser.post("/console/keys/missing/revoke", data=fields)
    assert response.status_code == 404
    assert 'value="trigger" checked' in response.text


@pytest.mark.parametrize(
    "page_url", ["", "//example.test", "/console/missing", "/console/session", "/console/é"]
)
async def test_error_is_shown_if_the_page_of_its_form_is_unavailable(browser, page_url):
    form = await find_form(browser, "/console/keys", "/console/keys")
    response = await submit_form(browser, form, _page=page_url)
    assert response.status_code == 400
    assert "choose at least one" in response.text


async def test_unknown_paths_and_invalid_parameters_get_a_console_page(browser):
    for path, status in [
        ("/console/missing/page", 404),
        ("/console/keys/x/revoke", 404),
        ("/console/workflows/missing", 404),
        ("/console/keys?cursor=%25", 400),
    ]:
        response = await browser.get(path)
        assert (response.status_code, 'aria-label="Console"' in response.text) == (status, True), path
    assert (await browser.get("/console/")).headers["location"] == "/console"


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [({"now": "2207-01-01T00:00"}, "days ahead"), ({"now": "2007-01-01T00:00"}, "days back")],
)
async def test_distant_clock_time_needs_confirmation(api, browser, fields, expected_text):
    form = await find_form(browser, "/console/clock", "/console/clock")
    assert expected_text in (await submit_form(browser, form, **fields)).text
    assert abs(api.stack.host.clock.offset.total_seconds()) < 5


async def test_clock_step_that_expires_history_needs_confirmation(api, browser):
    await api.patch("/v1/settings", {"retention": "1h"})
    await api.create_workflow("note", "email")
    await api.create_recipient()
    await api.trigger("note")
    await api.wait_for_messages(1, "sent")
    form = await find_form(browser, "/console/clock", "/console/clock")
    response = await submit_form(browser, form, by="3h")
    assert 'Finished messages</th> <td class="end nowrap">1<' in response.text
    assert abs(api.stack.host.clock.offset.total_seconds()) < 5
    await submit_form(browser, list_forms(response)[-1])
    assert api.stack.host.clock.offset.total_seconds() == pytest.approx(3 * 3600, abs=60)
