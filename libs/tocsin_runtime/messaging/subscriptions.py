"""The handlers, consumer groups and topics that follow from a service's declaration."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tocsin_events.audit import ChangeRecorded
from tocsin_events.base import LANES, Event
from tocsin_events.control import (
    CreditReturned,
    DefinitionChanged,
    Erasure,
    FailureActionRequest,
    RecordDeadLettered,
)
from tocsin_events.losses import RecordsLost
from tocsin_events.runs import SharedData, SharedDataInUse
from tocsin_runtime.definitions.cache import store_definitions
from tocsin_runtime.failures.dead_letter import handle_failure_actions
from tocsin_runtime.privacy.erasure import handle_erasures
from tocsin_runtime.service import EventHandler, Service
from tocsin_runtime.shared_data.store import store_shared_data
from tocsin_runtime.shared_data.sweep import mark_data_in_use

_DEFAULT_HANDLERS: list[EventHandler[Any]] = [
    EventHandler(DefinitionChanged, store_definitions),
    EventHandler(Erasure, handle_erasures, exclusive=True),
    EventHandler(FailureActionRequest, handle_failure_actions),
    EventHandler(SharedData, store_shared_data),
    EventHandler(SharedDataInUse, mark_data_in_use),
]


def get_handlers(service: Service) -> dict[str, EventHandler[Any]]:
    """Return the handlers of `service` by event type, including the defaults that it does not override."""
    return {handler.event_class.event_type: handler for handler in [*_DEFAULT_HANDLERS, *service.handlers]}


def list_published_classes(service: Service) -> list[type[Event]]:
    """Return the event classes that `service` declares, and those that the runtime emits on its behalf."""
    classes = list(service.publishes)
    if any(handler.event_class.carries_credit for handler in service.handlers):
        classes.append(CreditReturned)
    return list(dict.fromkeys([*classes, ChangeRecorded, RecordDeadLettered, RecordsLost, SharedDataInUse]))


def list_consumer_names(handler: EventHandler[Any]) -> Sequence[str]:
    """Return the names of the consumers that call `handler`.

    Each lane has a separate consumer, so that a backlog in one lane cannot delay another lane.
    """
    return LANES if handler.event_class.has_lane_topics else [handler.consumer]


def get_topics_by_consumer(service: Service, channels: Sequence[str]) -> dict[str, list[str]]:
    """Return the sorted topics of each consumer of `service`. Per-channel topics are those of `channels`."""
    topics: defaultdict[str, set[str]] = defaultdict(set)
    for handler in get_handlers(service).values():
        event_class = handler.event_class
        for channel in channels if event_class.has_channel_topics else [""]:
            for consumer_name in list_consumer_names(handler):
                topics[consumer_name].add(event_class.build_topic_name(channel, lane=consumer_name))
    return {consumer_name: sorted(names) for consumer_name, names in topics.items()}


def get_group_id(service: Service, consumer_name: str) -> str:
    return f"tocsin.{service.name}.{consumer_name}"
