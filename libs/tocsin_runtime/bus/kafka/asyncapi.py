"""Declares each service's subscribers and publishers on FastStream, which generates the AsyncAPI document.

FastStream has no support for msgspec schemas, address parameters or consumer groups in its document, so
those are added afterwards.
"""

import inspect
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import NamedTuple

from faststream.kafka import KafkaBroker
from faststream.specification import AsyncAPI
from msgspec.json import schema_components
from pydantic import BaseModel

from tocsin.models.base import CHANNELS, Json
from tocsin_events.base import LANES, Event
from tocsin_runtime.messaging.subscriptions import (
    get_group_id,
    get_handlers,
    list_consumer_names,
    list_published_classes,
)
from tocsin_runtime.service import Service

_DESCRIPTION = """\
Each record's value is one event as JSON, and its key begins with the tenant. Delivery is at least once and \
unordered. Consumers ignore unknown fields. Only Tocsin writes to these topics. In addition to its `send` \
operations, a service republishes an event that it receives when an operator retries that event."""
_PARAMETERS = {"channel": CHANNELS, "lane": LANES}
_SCHEMA_PATH = "#/components/schemas/"


class _Declaration(NamedTuple):
    title: str
    """The key of both the channel and the operation in FastStream's document."""
    service: Service
    event_class: type[Event]
    group_ids: Sequence[str] = ()


def _get_address(event_class: type[Event]) -> str:
    return event_class.build_topic_name("{channel}", "{lane}")


def _get_description(event_class: type[Event]) -> str:
    return inspect.cleandoc(event_class.__doc__ or event_class.__name__)


def _declare_service(broker: KafkaBroker, service: Service) -> Iterator[_Declaration]:
    """Declare one subscriber per handler of `service`, and one publisher per event class that it emits."""
    for event_type, handler in get_handlers(service).items():
        event_class, title = handler.event_class, f"{service.name}.{event_type}"
        broker.subscriber(_get_address(event_class), title=title, description=_get_description(event_class))
        group_ids = [get_group_id(service, name) for name in list_consumer_names(handler)]
        yield _Declaration(title, service, event_class, group_ids)
    for event_class in list_published_classes(service):
        title = f"{service.name}.{event_class.event_type}.send"
        broker.publisher(_get_address(event_class), title=title, description=_get_description(event_class))
        yield _Declaration(title, service, event_class)


def _build_schemas(event_classes: Sequence[type[Event]]) -> tuple[dict[type[Event], Json], Json]:
    """Return the payload schema of each event class, and the named schemas that the payloads reference."""
    model_schemas: Json = {}

    def build_model_reference(model: type[BaseModel]) -> Json:
        schema = model.model_json_schema(ref_template=_SCHEMA_PATH + "{model}")
        model_schemas.update(schema.pop("$defs", {}) | {model.__name__: schema})
        return {"$ref": _SCHEMA_PATH + model.__name__}

    variants = [variant for event_class in event_classes for variant in event_class.list_variants()]
    references, struct_schemas = schema_components(
        variants, schema_hook=build_model_reference, ref_template=_SCHEMA_PATH + "{name}"
    )
    payloads = {}
    for event_class in event_classes:
        options = [references[variants.index(variant)] for variant in event_class.list_variants()]
        payloads[event_class] = options[0] if len(options) == 1 else {"oneOf": options}
    return payloads, dict(sorted((struct_schemas | model_schemas).items()))


def _add_details(document: Json, declaration: _Declaration, payload: Json) -> None:
    title, service, event_class, group_ids = declaration
    channel, operation = document["channels"][title], document["operations"][title]
    del channel["servers"]
    channel["parameters"] = {
        name: {"enum": list(values)}
        for name, values in _PARAMETERS.items()
        if f"{{{name}}}" in channel["address"]
    }
    channel["messages"] = {
        key: {"name": event_class.__name__, "payload": payload} for key in channel["messages"]
    }
    cleanup_policy = "compact" if event_class.is_compacted else "delete"
    channel["bindings"] = {"kafka": {"topicConfiguration": {"cleanup.policy": [cleanup_policy]}}}
    operation["tags"] = [{"name": service.name}]
    if group_ids:
        operation["bindings"] = {"kafka": {"groupId": {"type": "string", "enum": group_ids}}}


def build_asyncapi_document(services: Sequence[Service]) -> Json:
    """Return the AsyncAPI 3.0 document of `services`. The broker is never connected."""
    broker = KafkaBroker(logger=None)
    declarations = [declaration for service in services for declaration in _declare_service(broker, service)]
    api = AsyncAPI(broker, title="Tocsin's topics", version=version("tocsin"), description=_DESCRIPTION)
    document: Json = api.to_specification().to_jsonable()
    del document["servers"]  # The broker's address depends on the deployment.
    for section in ("channels", "operations"):  # FastStream's order differs between processes.
        document[section] = dict(sorted(document[section].items()))
    payloads, schemas = _build_schemas(list(dict.fromkeys(item.event_class for item in declarations)))
    document["components"] = {"schemas": schemas}
    for declaration in declarations:
        _add_details(document, declaration, payloads[declaration.event_class])
    return document
