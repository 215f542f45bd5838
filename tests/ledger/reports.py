"""Helpers that build reports, record them in the ledger and query its API."""

from tocsin_events import ids
from tocsin_events.control import DefinitionChanged
from tocsin_events.outcomes import Outcome
from tocsin_events.runs import RunReport
from tocsin_runtime.background.cleaner import Cleaner
from tocsin_runtime.messaging.batch_handling import handle_batch


def build_envelope(api, trigger=None, recipient="ana", position=0, **fields):
    id = ids.build_message_id(ids.build_run_id(trigger or ids.generate_id(), recipient), position)
    return api.build_envelope(id=id, recipient=recipient, **fields)


def build_outcome(envelope, sequence, status, **details):
    return Outcome(
        envelope=envelope, sequence=sequence, status=status, **{"at": envelope.accepted_at} | details
    )


def build_run_report(envelope, sequence, status, **details):
    common_fields = envelope.to_dict(
        "tenant", "recipient", "workspace", "workflow", "version", "lane", "accepted_at", "idempotency_key"
    )
    details = {"at": envelope.accepted_at} | details
    return RunReport(
        **common_fields, id=ids.get_run_id(envelope.id), sequence=sequence, status=status, **details
    )


async def record_events(api, *events):
    """Pass `events` to the ledger's handlers, and return after they have committed."""
    runtime = api.stack.runtimes["ledger"]
    for event_type in dict.fromkeys(event.event_type for event in events):
        await handle_batch(
            runtime,
            runtime.handlers[event_type],
            [event for event in events if event.event_type == event_type],
        )


async def get_json(api, path, **filters):
    """GET `path`. Unlike `api.get`, this passes `status` as a filter, not as the expected HTTP status."""
    response = await api.request("GET", path, params=filters)
    assert response.is_success, response.text
    return response.json()


async def list_all(api, path="/v1/messages", **filters):
    """Return the items of every page of `path`."""
    page = await get_json(api, path, **filters)
    remaining_items = await list_all(api, path, **filters | {"cursor": page["next"]}) if page["next"] else []
    return page["items"] + remaining_items


async def store_definition(api, kind, name="", **body):
    await record_events(
        api,
        DefinitionChanged(
            tenant=api.tenant, kind=kind, name=name, version=ids.get_current_timestamp(), body=body
        ),
    )


async def run_cleaner(runtime):
    while await runtime.get_component(Cleaner).run_once() < 1:
        pass


async def get_counts(api, **filters):
    return (await api.get("/v1/stats", **filters))["counts"]
