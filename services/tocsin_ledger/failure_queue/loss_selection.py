"""Pure functions that select the pending entries which a lost offset range can affect."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Literal

from tocsin.models.base import CHANNELS
from tocsin_events.base import LANES
from tocsin_events.losses import RecordsLost
from tocsin_ledger.tables import LedgerEntry
from tocsin_ledger.write.fold import RUN_CHANNEL
from tocsin_runtime.bus.kafka.producer import choose_partition

MAX_CLOCK_SKEW = timedelta(seconds=2)
MAX_PUBLISH_SKEW = timedelta(minutes=10)
"""The maximum delay between two records of one transaction, if the outbox retries one of them."""


@dataclass(frozen=True)
class TopicEffect:
    """The entries that stay pending when records of one event type are lost."""

    statuses: tuple[str, ...]
    channels: tuple[str, ...] = CHANNELS
    reason: str | None = None
    is_written_with_report: bool = False
    """Whether the lost record was emitted in the same transaction as the entry's last report.

    If so, an entry recorded more than `MAX_PUBLISH_SKEW` before the loss's `earliest_time` is not affected.
    """
    has_message_lane: bool = True
    lost: Literal["work", "reports", "progress"] = "work"


_DIGEST_EFFECT = TopicEffect(("held",), ("email",), reason="digest", has_message_lane=False)
# A lost recheck request or response affects only in-app messages. The sender repeats an unanswered recheck,
# but the inbox cannot, because it stores nothing during a recheck.
_RECHECK_EFFECT = TopicEffect(("queued", "held"), ("in_app",))
_EFFECTS = {
    "decisions": TopicEffect(("held", "queued", "running"), (*CHANNELS, RUN_CHANNEL)),
    "cleared": TopicEffect(("queued",), is_written_with_report=True),
    "deliveries": TopicEffect(("queued",)),
    "holds": TopicEffect(("held",), is_written_with_report=True),
    "wakes": TopicEffect(("held",)),
    "renewals": _RECHECK_EFFECT,
    "verdicts": _RECHECK_EFFECT,
    "digest-pages": _DIGEST_EFFECT,
    "digest-requests": _DIGEST_EFFECT,
    "outcomes": TopicEffect(("queued", "held", "retrying"), lost="reports"),
    "runs": TopicEffect(("running",), (RUN_CHANNEL,), lost="reports"),
    "progress": TopicEffect(("running",), (RUN_CHANNEL,), lost="progress"),
}


def get_topic_effect(topic: str) -> TopicEffect:
    """Return the effect of a loss on the internal `topic`. It has no statuses if no entry is affected."""
    _, event_type, *suffixes = topic.split(".")
    effect = _EFFECTS.get(event_type, TopicEffect(()))
    if event_type == "deliveries" and "in_app" in suffixes:
        # The scheduler releases a held in-app message by publishing a Delivery.
        effect = replace(effect, statuses=("queued", "held"))
    if channels := set(suffixes).intersection(CHANNELS):
        effect = replace(effect, channels=tuple(channels.intersection(effect.channels)))
    return effect


def get_latest_time(loss: RecordsLost) -> datetime:
    """Return the latest time at which a record of `loss` can have been written."""
    return (loss.latest_time or loss.at) + MAX_CLOCK_SKEW


def _matches_lane(topic: str, entry: LedgerEntry) -> bool:
    lane = topic.rpartition(".")[2]
    if lane not in LANES:
        return True
    return entry.bulk == (lane == "bulk") and entry.urgent_lane in (None, lane == "urgent")


def _matches_partition(loss: RecordsLost, entry: LedgerEntry) -> bool:
    if not loss.partition_count:
        return True
    key = f"{entry.tenant}/{entry.recipient}".encode()
    return choose_partition(key, list(range(loss.partition_count))) == loss.partition


def _matches_time(loss: RecordsLost, effect: TopicEffect, entry: LedgerEntry) -> bool:
    # Use the earlier of the two times, because either can be too late: `updated_at` follows the test clock,
    # and `recorded_at` is delayed while the ledger has consumer lag.
    if min(entry.updated_at, entry.recorded_at) > get_latest_time(loss):
        return False
    # `earliest_time` cannot exclude a digest, because a digest can be sent to the renderer again without a
    # new report. A digest's entry is always `skewed`.
    if effect.is_written_with_report and loss.earliest_time and not entry.skewed:
        return entry.recorded_at >= loss.earliest_time - MAX_PUBLISH_SKEW
    return True


def is_affected(loss: RecordsLost, effect: TopicEffect, entry: LedgerEntry) -> bool:
    """Return whether `loss` can affect `entry`, which must have a status and a channel of `effect`."""
    # A lost PolicyRequest leaves a message `queued` only after an operator's retry.
    if loss.topic.startswith("tocsin.decisions.") and entry.status == "queued" and entry.reason != "retried":
        return False
    # A run can emit more reports after its StepProgress was lost, so lost progress is not filtered by time.
    return (
        effect.reason in (None, entry.reason)
        and (not effect.has_message_lane or _matches_lane(loss.topic, entry))
        and _matches_partition(loss, entry)
        and (effect.lost == "progress" or _matches_time(loss, effect, entry))
    )
