"""Kafka deletes records while every replica of their consumer is stopped, as retention does in an outage."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from signal import SIGTERM
from typing import Any

from chaos.experiment import Experiment, print_progress
from chaos.faults.catalog import stop_processes
from chaos.polling import poll_until
from chaos.tenants import INBOX_RECIPIENTS

_RENDERER_TOPIC = "tocsin.cleared.normal"
_SOURCE_EVENT_COUNT = 20
_TIMEOUT_SECONDS = 60

type OffsetRanges = set[tuple[int, int, int]]
"""A set of (partition, first offset, last offset)."""


@asynccontextmanager
async def _delete_new_records(experiment: Experiment, topic: str) -> AsyncIterator[OffsetRanges]:
    """Delete the records of `topic` when the block exits.

    The yielded set is then filled with the offset ranges of the records published during the block.
    """
    ranges: OffsetRanges = set()
    first_offsets = await experiment.topics.get_end_offsets(topic)
    yield ranges
    end_offsets = await experiment.topics.get_end_offsets(topic)
    await experiment.topics.delete_records(topic, end_offsets)
    ranges.update(
        (partition, first_offsets[partition], end_offset - 1)
        for partition, end_offset in end_offsets.items()
        if end_offset > first_offsets[partition]
    )


async def _list_losses(experiment: Experiment, key: str, topic: str) -> list[Any]:
    return [
        loss
        async for loss in experiment.api.iterate_items(key, "/v1/failures", "&kind=loss")
        if loss["topic"] == topic
    ]


async def _check_reported_ranges(
    experiment: Experiment, key: str, topic: str, expected: OffsetRanges
) -> list[Any]:
    """Return the failure queue's entries for `topic`, which must be exactly the `expected` ranges."""
    losses: list[Any] = []

    async def is_reported() -> bool:
        losses[:] = await _list_losses(experiment, key, topic)
        return len(losses) >= len(expected)

    await poll_until(_TIMEOUT_SECONDS, is_reported, interval=0.5)
    reported = sorted((loss["partition"], loss["offset"], loss["last_offset"]) for loss in losses)
    if not expected or reported != sorted(expected):
        experiment.add_violation(
            "lost", f"deleted {sorted(expected)} from {topic}; the failure queue has {reported}"
        )
    print_progress(
        f"{experiment.result.name}: {topic} lost {sorted(expected)}; the failure queue has {reported}"
    )
    return losses


async def delete_internal_records(experiment: Experiment) -> None:
    """Delete unconsumed records from the renderer's topic, and check that the failure queue reports them.

    Their messages remain `queued` in the ledger, so the action `fail-messages` must mark them as `failed`.
    """
    traffic, admin_key = experiment.traffic, experiment.deployment.admin_key
    await experiment.measure_recovery()
    async with stop_processes(experiment, experiment.deployment.list_replicas("renderer"), SIGTERM):
        async with _delete_new_records(experiment, _RENDERER_TOPIC) as ranges:
            expected_total = sum((await experiment.topics.get_end_offsets(_RENDERER_TOPIC)).values())
            for tenant in traffic.tenants:
                triggers = [
                    traffic.build_trigger(workflow, INBOX_RECIPIENTS)
                    for workflow in ("plain", "everywhere", "delayed")
                ]
                await traffic.send_triggers(tenant, *triggers)
                for expectation, _ in triggers:
                    expectation.failure_reason = "records_lost"
                    traffic.stop_awaiting(expectation)
                    expected_total += len(expectation.recipients) * len(expectation.channels)

            async def is_published() -> bool:
                return (
                    sum((await experiment.topics.get_end_offsets(_RENDERER_TOPIC)).values()) >= expected_total
                )

            if not await poll_until(_TIMEOUT_SECONDS, is_published, interval=0.5):
                raise TimeoutError(f"{_RENDERER_TOPIC} did not reach {expected_total} records")
        # This trigger's records come after the deleted range, so its messages must be delivered.
        await traffic.send_triggers(traffic.tenants[0], traffic.build_trigger("plain", INBOX_RECIPIENTS))
    await experiment.measure_recovery()
    for loss in await _check_reported_ranges(experiment, admin_key, _RENDERER_TOPIC, ranges):
        await experiment.api.resolve_failure(admin_key, loss["id"], "fail-messages")
    experiment.result.faults["Records deleted from an internal topic"] += 1


async def delete_source_records(experiment: Experiment) -> None:
    """Delete unconsumed events from a source topic, and check that the tenant's failure queue reports them.

    The events never became messages, so only the offset range in the failure queue records the loss.
    """
    traffic, tenant = experiment.traffic, experiment.traffic.tenants[0]
    topic = f"{tenant.name}.events"

    async def publish_events(*, is_expected: bool) -> None:
        events = (traffic.publish_event(tenant, is_expected=is_expected) for _ in range(_SOURCE_EVENT_COUNT))
        await asyncio.gather(*events)

    async def is_delivered() -> bool:
        return not traffic.pending_count

    await publish_events(is_expected=True)
    if not await poll_until(_TIMEOUT_SECONDS, is_delivered):
        raise TimeoutError(f"the first events on {topic} were not delivered")
    async with stop_processes(experiment, experiment.deployment.list_replicas("ingestion"), SIGTERM):
        async with _delete_new_records(experiment, topic) as ranges:
            await publish_events(is_expected=False)
        await publish_events(is_expected=True)
    for loss in await _check_reported_ranges(experiment, tenant.key, topic, ranges):
        await experiment.api.resolve_failure(tenant.key, loss["id"], "discard")
    experiment.result.faults["Records deleted from a source topic"] += 1
