"""Integration tests of the client against running services."""

import dataclasses
import inspect
import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from types import SimpleNamespace
from typing import get_args

import pytest
from pydantic import BaseModel, Field

from tests.support.stack import wait_until
from tocsin import AsyncClient, Template, Workflow, errors
from tocsin.client.api import BaseClient
from tocsin.client.transports import CallGroup, operation, paged
from tocsin.models.recipients import Profile
from tocsin.models.triggers import Trigger
from tocsin_cli.server.runner import build_openapi_document

# The routes that the client does not cover, because browsers, email clients and providers call them.
NON_CLIENT_PATHS = re.compile(r"/v1/(callbacks|unsubscribe)/.*|/v1/audit/export|.*/stream|(?!/v1/).*")
ARGUMENTS = {"triggers": [], "recipients": [], "version": 1}


def iter_client_calls():
    """Yield the ApiCall of every client method, built with placeholder arguments.

    Each method is called with only its required arguments, and then once more for each optional argument.
    """
    api = BaseClient(
        SimpleNamespace(
            credentials=None, run=lambda call: call, iterate=lambda query: query.build_first_call()
        )
    )
    yield api.trigger("x", to="x")
    for group in [api, *(value for value in vars(api).values() if isinstance(value, CallGroup))]:
        for name in set(dir(group)) - {"request"}:
            if isinstance(inspect.getattr_static(group, name), operation | paged):
                method = getattr(group, name)
                required, optional = [], []
                for parameter in inspect.signature(method).parameters.values():
                    if parameter.kind is parameter.VAR_KEYWORD:
                        optional += get_args(parameter.annotation)[0].__annotations__
                    else:
                        (required if parameter.default is parameter.empty else optional).append(
                            parameter.name
                        )
                for names in [required, *([*required, optional_name] for optional_name in optional)]:
                    yield method(**{name: ARGUMENTS.get(name, "x") for name in names})


def test_client_calls_match_openapi_routes():
    routes = {
        (method.upper(), path): route
        for path, methods in build_openapi_document()["paths"].items()
        for method, route in methods.items()
        if not NON_CLIENT_PATHS.fullmatch(path)
    }
    covered_routes, mismatches = set(), set()
    for call in iter_client_calls():
        matching_routes = [
            (method, path)
            for method, path in routes
            if method == call.method
            and re.fullmatch(re.sub(r"{\w+}", "x", path.replace("{action}", "(retry|discard)")), call.path)
        ]
        if not matching_routes:
            mismatches.add(f"{call.method} {call.path}")
            continue
        covered_routes.update(matching_routes)
        route = routes[matching_routes[0]]
        parameter_names = {parameter["name"] for parameter in route.get("parameters", [])}
        mismatches.update(f"{call.path}?{name}" for name in call.query.keys() - parameter_names)
        [response] = [value for status, value in route["responses"].items() if status.startswith("2")]
        model = call.response_type and re.sub(r"Page\[(\w+)]", r"\1Page", call.response_type.__name__)
        schema = response.get("content", {}).get("application/json", {}).get("schema", {}).get("$ref", "")
        schema = schema.replace("Listing", "Page")  # Both have the same JSON structure.
        # The route returns MessageDetail only with the query parameter `detail`, which the client never sets.
        schema = schema.replace("MessageOrMessageDetail", "Message")
        if model not in (None, "dict") and model not in schema and "InboxPage" not in schema:
            mismatches.add(f"{call.method} {call.path} returns {schema}, not {model}")
    assert (mismatches, routes.keys() - covered_routes) == (set(), set())


@pytest.fixture
async def client(api):
    async with AsyncClient(api.stack.settings.public_url, api.key) as client:
        yield client


class DealWon(BaseModel):
    title: str = Field(serialization_alias="name")
    amount: Decimal
    closed_at: datetime
    currency: str = "EUR"


async def test_typed_workflow_validates_data_and_passes_defaults_to_templates(client):
    deal_won = Workflow[DealWon](key="deal-won", steps=[{"channel": "in_app"}])
    text = "{{ name }} {{ amount }} {{ currency }} {{ closed_at }}"
    await client.workflows.put(deal_won.key, deal_won)
    await client.templates.put("deal-won", Template(key="deal-won", channels={"in_app": {"text": text}}))

    with pytest.raises(errors.Invalid, match="amount"):
        await client.trigger("deal-won", to="ana", data={"name": "Acme", "closed_at": "2026-01-02T00:00:00Z"})
    data = DealWon(title="Acme", amount="10.50", closed_at=datetime(2026, 1, 2, tzinfo=UTC))
    await client.trigger(deal_won, to={"id": "ana"}, data=data)

    async def list_unread_items():
        return [item async for item in client.inbox.list("ana", unread=True)]

    [item] = await wait_until(list_unread_items)
    assert item.text == "Acme 10.50 EUR 2026-01-02T00:00:00Z"
    assert (await client.inbox.read("ana", item.id)).read_at
    assert await list_unread_items() == []


def test_workflow_data_type_can_be_dataclass():
    @dataclasses.dataclass
    class Shipped:
        order: str

    assert Workflow[Shipped](key="w", steps=[{"channel": "sms"}]).data_schema["required"] == ["order"]


async def test_trigger_batch_send_publish_and_cancel_end_to_end(client, api):
    await api.create_workflow("note", "in_app", events=[{"type": "noted", "to": "data.who"}])
    await client.recipients.upsert({"id": id} for id in "abcd")
    await client.audiences.add("some", ["a"])

    scheduled = await client.trigger(
        "note", to={"audience": "some"}, send_at=datetime.now(UTC) + timedelta(days=1)
    )
    assert (await client.cancel(trigger_id=scheduled.trigger_id)).trigger_ids == [scheduled.trigger_id]
    batch = await client.trigger_batch(
        [Trigger(workflow="note", to=["b"]), {"workflow": "nope", "to": ["b"]}]
    )
    assert [type(item).__name__ for item in batch.items] == ["Accepted", "Problem"]
    await client.send("hi", to="c", channels=["in_app"], content={"subject": "Hi", "text": "Hello"})
    event = {"specversion": "1.0", "id": "1", "source": "crm", "type": "noted", "data": {"who": "d"}}
    assert [(await client.publish([event])).items[0].duplicate for _ in range(2)] == [False, True]

    await api.wait_for_messages(3, status="sent")
    assert {message.recipient async for message in client.messages.list(status="sent")} == set("bcd")


async def test_update_sends_only_set_fields(client):
    await client.recipients.put("a b?é", Profile(name="Ana", email="ana@example.test", locale="de"))
    changed = await client.recipients.update("a b?é", Profile(name="Anna", locale=None))
    assert (changed.name, changed.email, changed.locale) == ("Anna", "ana@example.test", None)

    await client.preferences.put({"channels": {"sms": False, "email": False}}, recipient=changed.id)
    view = await client.preferences.update({"channels": {"sms": None}}, recipient=changed.id)
    assert view.data == {"channels": {"email": False}}


async def test_list_iterates_over_all_pages(client):
    ids = [f"p{number:03}" for number in range(450)]
    await client.audiences.add("all", ids)
    assert [member.id async for member in client.audiences.members("all")] == ids
