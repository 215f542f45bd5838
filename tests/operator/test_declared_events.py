"""The AsyncAPI document is generated from `Service.publishes`, so services must emit only those events."""

import ast
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.operator.stored_data import wait_for_tables
from tests.operator.test_erasure import MARKERS, RECIPIENT_PATH, populate_recipient_data
from tocsin_cli.server.runner import SERVICES, load_services
from tocsin_events.base import Event
from tocsin_runtime.messaging.outbox import Outbox
from tocsin_runtime.messaging.subscriptions import get_handlers, list_published_classes

_NESTED_EVENT_TYPES = {"sender": {"wakes"}}
"""Events that a service constructs inside a Hold, and that the scheduler publishes."""


def get_declared_types(service):
    return {event_class.event_type for event_class in list_published_classes(service)}


async def test_services_emit_only_declared_events(api, smtp_server, sink, monkeypatch):
    emitted_types, commit = defaultdict(set), Outbox.commit

    async def record_commit(outbox, tx):
        for records in tx.records.values():
            emitted_types[tx.runtime.service.name] |= {record.decode().event_type for record in records}
        return await commit(outbox, tx)

    monkeypatch.setattr(Outbox, "commit", record_commit)
    await api.patch("/v1/settings", {"publish_statuses": True})
    await populate_recipient_data(api, smtp_server, sink)
    await api.delete("/v1/pauses/stop")
    await api.wait_for_messages(1, workflow="paused")
    await api.delete(RECIPIENT_PATH)
    await wait_for_tables(api.stack, MARKERS, lambda tables: not tables)

    assert emitted_types.keys() == set(SERVICES)
    for name, event_types in emitted_types.items():
        assert event_types <= get_declared_types(api.stack.runtimes[name].service), name


@pytest.mark.parametrize("name", SERVICES)
def test_constructed_events_are_declared_or_consumed(name):
    """Check the source code, to cover the code paths that the end-to-end test does not run."""
    [service] = load_services([name])
    types_by_class_name = {
        variant.__name__: event_type
        for event_type, event_class in Event.classes_by_type.items()
        for variant in event_class.list_variants()
    }
    called_names = {
        node.func.id
        for path in Path(find_spec(f"tocsin_{name}").origin).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    }
    constructed_types = {types_by_class_name[key] for key in called_names & types_by_class_name.keys()}
    unpublished_types = get_handlers(service).keys() | _NESTED_EVENT_TYPES.get(name, set())
    assert constructed_types - unpublished_types <= get_declared_types(service)
