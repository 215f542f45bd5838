"""The editors and the workflow page over plain HTTP, as a browser without JavaScript uses them."""

import json
from datetime import timedelta
from html import unescape
from html.parser import HTMLParser
from importlib.metadata import EntryPoint

import httpx
import pytest

from tests.scheduler.test_examples import EXAMPLES
from tests.sender.accounts.test_plugin_example import Pager
from tests.support.stack import wait_until
from tocsin.definitions import DEFINITION_CLASSES
from tocsin.models.steps.tree import MAX_BRANCH_DEPTH
from tocsin_cli.apply.yaml_files import read_yaml_file
from tocsin_sender.providers import load_provider_types


class FormParser(HTMLParser):
    """Collects the values of a page's hidden and text inputs and of its textareas."""

    def __init__(self, html):
        super().__init__()
        self.fields, self._textarea_name = {}, None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        if tag == "input" and attributes.get("type") != "checkbox" and "name" in attributes:
            self.fields[attributes["name"]] = attributes.get("value", "")
        if tag == "textarea":
            self._textarea_name = attributes["name"]
            self.fields[self._textarea_name] = ""

    def handle_data(self, data):
        if self._textarea_name:
            self.fields[self._textarea_name] = data.removeprefix("\n")

    def handle_endtag(self, tag):
        self._textarea_name = None


@pytest.fixture
async def session(api):
    async with httpx.AsyncClient(base_url=f"{api.stack.settings.public_url}/console") as client:
        await client.post("/sign-in", data={"key": api.key})
        yield client


async def read_form(session, path):
    response = await session.get(path)
    assert response.status_code == 200, path
    return FormParser(response.text).fields


async def test_every_example_has_a_working_preview_and_test_trigger(api, session):
    for path in sorted(EXAMPLES.glob("*.yaml")):
        for body in (document.content for document in read_yaml_file(path)):
            await api.put(f"/v1/{DEFINITION_CLASSES[body.pop('kind')].collection}/{body.pop('key')}", body)
    await api.create_recipient()
    for template in (await api.get("/v1/templates"))["items"]:
        assert (await api.post(f"/v1/templates/{template['key']}/preview"))["warnings"] == []
    for workflow in (await api.get("/v1/workflows"))["items"]:
        path = f"/workflows/{workflow['key']}"
        fields = await read_form(session, path)
        response = await session.post(path, data=fields | {"to": "ana"})
        assert response.status_code == 303, (path, fields["data"])
    starts_at = json.loads((await read_form(session, "/workflows/visit-reminder"))["data"])["starts_at"]
    assert starts_at > api.stack.host.clock.now().isoformat()


async def test_every_provider_type_has_a_form_with_all_its_settings(api, session):
    types = (await api.get("/v1/provider-types"))["items"]
    assert {"smtp", "ses", "apns"} < {entry["type"] for entry in types}
    for entry in types:
        page = (await session.get("/providers/-/new", params={"type": entry["type"]})).text
        names = entry["settings_schema"]["properties"]
        assert [name for name in names if f'name="settings.{name}"' not in page] == []


async def test_plugin_gets_a_form_and_a_broken_plugin_is_omitted(api, session, monkeypatch):
    for name, target in {"pager": f"{Pager.__module__}:Pager", "broken": "missing_module:Provider"}.items():
        monkeypatch.setitem(load_provider_types(), name, EntryPoint(name, target, ""))
    types_page = (await session.get("/providers/-/types")).text
    assert ("pager for SMS" in types_page, "broken" in types_page) == (True, False)
    inputs = {"key": "main", "settings.url": "http://127.0.0.1:1", "settings.api_key": "pager-key"}
    fields = await read_form(session, "/providers/-/new?type=pager") | inputs
    await session.post("/providers/-/new", data=fields | {"command": "save"})
    saved = await api.get("/v1/providers/main")
    assert (saved["channel"], saved["secrets"]) == ("sms", ["api_key"])


async def test_most_deeply_nested_workflow_can_be_edited(api, session):
    step = {"channel": "email"}
    for _ in range(3):
        step = {"channel": "email", "fallback": {"steps": [step]}}
    for _ in range(MAX_BRANCH_DEPTH):
        step = {"branch": [{"steps": [step]}]}
    before = await api.put("/v1/workflows/deep", {"steps": [step]})
    fields = await read_form(session, "/workflows/deep/edit") | {"description": "New"}
    assert sum(name.endswith(".template") for name in fields) == 4
    text_fields = {name: value for name, value in fields.items() if value}
    await session.post("/workflows/deep/edit", data=text_fields | {"command": "save"})
    assert await api.get("/v1/workflows/deep") == before | {"description": "New", "version": 2}


async def test_removed_attachment_does_not_override_those_of_the_default_locale(api, session):
    attachment = {"filename": "a.txt", "content_type": "text/plain", "content": "A"}
    email = {"subject": "Hi", "text": "Hi", "attachments": [attachment]}
    locales = {"de": {"email": {"subject": "Hallo"}}}
    await api.put("/v1/templates/hello", {"channels": {"email": email}, "locales": locales})
    fields, path = await read_form(session, "/templates/hello?locale=de"), "locales.de.email.attachments"
    for command in (f"add {path} AttachmentTemplate", f"remove {path}.0", "save"):
        assert (f"{path}.0.filename" in fields) == command.startswith("remove")
        response = await session.post("/templates/hello/edit", data=fields | {"command": command})
        fields = FormParser(response.text).fields
    assert response.status_code == 303
    assert (await api.get("/v1/templates/hello"))["locales"] == locales


async def test_definition_deleted_by_another_user_is_created_again(api, session):
    await api.put("/v1/segments/all", {"filter": "true"})
    fields = await read_form(session, "/segments/all/edit") | {"filter": "false", "command": "save"}
    await api.delete("/v1/segments/all")
    response = await session.post("/segments/all/edit", data=fields)
    assert (response.status_code, "Someone deleted this segment" in response.text) == (409, True)
    await session.post("/segments/all/edit", data=FormParser(response.text).fields | {"command": "save"})
    assert (await api.get("/v1/segments/all"))["filter"] == "false"


async def test_repeated_save_creates_one_version(api, session):
    await api.create_workflow("note", "email")
    fields = await read_form(session, "/workflows/note/edit") | {"description": "New", "command": "save"}
    assert [(await session.post("/workflows/note/edit", data=fields)).status_code for _ in "12"] == [303, 303]
    assert (await api.get("/v1/workflows/note"))["version"] == 2


async def test_draft_of_another_definition_is_rejected(api, session):
    for key in ("a", "b"):
        await api.put(f"/v1/segments/{key}", {"filter": "true"})
    fields = await read_form(session, "/segments/a/edit") | {"command": "delete"}
    for draft in (fields["draft"], "é", ""):
        assert (await session.post("/segments/b/edit", data=fields | {"draft": draft})).status_code == 400


async def test_read_only_session_cannot_save(api, session):
    await api.put("/v1/segments/all", {"filter": "true"})
    await session.post("/sign-in", data={"key": api.stack.keys.issue_api_key("reader", api.tenant, ["read"])})
    assert "Save segment" not in (await session.get("/segments/all/edit")).text
    fields = await read_form(session, "/segments/all/edit") | {"filter": "false", "command": "save"}
    assert (await session.post("/segments/all/edit", data=fields)).status_code == 403


async def test_workflow_page_shows_the_pauses_that_hold_its_messages(api, session):
    await api.create_workflow("note", "email")
    pauses = {
        "all": {},
        "email": {"channel": "email"},
        "sms": {"channel": "sms"},
        "other": {"campaign": "other"},
    }
    for key, pause in pauses.items():
        await api.put(f"/v1/pauses/{key}", pause | {"note": f"note-{key}"})
    page = (await session.get("/workflows/note")).text
    assert [key for key in pauses if f"note-{key}" in page] == ["all", "email"]
    response = await session.post("/pauses/all", data=FormParser(page).fields | {"rate": "50"})
    assert response.status_code == 400
    assert "such as 50/s, 600/m" in unescape(response.text)
    assert "Test trigger" in response.text


async def test_test_trigger_does_not_replace_a_stored_address(api, session):
    await api.create_workflow("note", "email")
    await api.create_recipient()
    fields = await read_form(session, "/workflows/note") | {"to": "ana", "email": "me@example.test"}
    assert "this recipient exists" in (await session.post("/workflows/note", data=fields)).text
    assert (await api.get("/v1/recipients/ana"))["email"] == "ana@example.test"


async def test_campaign_shows_why_its_scheduled_send_failed(api, session):
    await api.create_workflow("news", "in_app")
    await api.post("/v1/audiences/all/members", {"recipients": ["ana"]})
    send_at = (api.stack.host.clock.now() + timedelta(hours=1)).isoformat()
    await api.put("/v1/campaigns/launch", {"workflow": "news", "audience": "all", "send_at": send_at})
    await api.post("/v1/campaigns/launch/start")
    await api.delete("/v1/workflows/news")
    api.stack.advance_clock("1h")

    async def find_failure():
        return "The scheduled send failed" in (page := (await session.get("/campaigns")).text) and page

    assert "no workflow" in await wait_until(find_failure)
