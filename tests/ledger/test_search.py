"""Compares search results and counts with a naive evaluation of a random history."""

import asyncio
import random
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.ledger.reports import (
    build_envelope,
    build_outcome,
    build_run_report,
    get_json,
    list_all,
    record_events,
)
from tests.support.stack import TenantApi, run_stack
from tocsin.models.statuses import RunStatus, Status
from tocsin_events import ids
from tocsin_ledger.query.stats import split_time_range
from tocsin_ledger.write.counters import DAY, HOUR, MINUTE, STATUS_PRECEDENCE, get_best_status

FILTERS = (
    *("trigger_id", "run_id", "recipient", "workflow", "workspace", "category", "channel"),
    *("idempotency_key", "status", "reason", "provider"),
)


def generate_history(api, rng):
    """Return random outcomes, and the expected final fields of each message."""
    outcomes, expected = [], []
    start = datetime.now(UTC) - timedelta(days=3)
    for number in range(60):
        at = start + timedelta(seconds=rng.uniform(0, rng.choice([100, 5000, 250_000])))
        # The timestamp in some ids differs from the acceptance time, as with the test clock.
        id_time = at + timedelta(days=rng.choice([0, 0, 0, -9, 9]))
        trigger = ids.build_min_id(int(id_time.timestamp() * 1e6)) + f"{number:012x}"
        common_fields = {
            "accepted_at": at,
            "workflow": rng.choice(["deal", "code", "news"]),
            "category": rng.choice(["sales", "account"]),
            "lane": rng.choice(["normal", "bulk"]),
            "idempotency_key": rng.choice([None, f"key-{number}", "reused"]),
        }
        for recipient in rng.sample(["ana", "ben", "cy", "dee"], rng.randint(1, 4)):
            workspace = rng.choice([None, "acme", "acme", "acme", "tiny"])
            for position, channel in enumerate(rng.sample(["email", "sms", "push"], rng.randint(1, 3))):
                envelope = build_envelope(
                    api, trigger, recipient, position, channel=channel, workspace=workspace, **common_fields
                )
                status, reason = rng.choice(get_args(Status)), rng.choice([None, "cap", "paused"])
                provider = rng.choice(["main", "spare"])
                outcomes += [
                    build_outcome(envelope.replace(workspace=None), 1, "held", reason="delay"),
                    build_outcome(envelope, 2, "retrying", provider="first"),
                    build_outcome(envelope, 3, "retrying", provider=provider),
                    build_outcome(envelope, 4, status, reason=reason),
                ]
                final_fields = {
                    "status": status,
                    "reason": reason,
                    "provider": provider,
                    "trigger_id": trigger,
                }
                expected.append(envelope.to_dict() | final_fields | {"run_id": ids.get_run_id(envelope.id)})
    return outcomes, sorted(expected, key=lambda item: item["id"], reverse=True)


@pytest.fixture(scope="module")
async def history(postgres, ledger):
    """A history that two replicas each recorded completely, in small batches and in different orders."""
    api, rng = await ledger.create_tenant(), random.Random(9)
    outcomes, expected = generate_history(api, rng)
    async with run_stack(postgres, names=["ledger"], database_url=ledger.settings.database_url) as second:
        replicas = [api, TenantApi(second, api.tenant, api.key)]

        async def record_in_batches(replica, shuffled):
            for start in range(0, len(shuffled), 40):
                await record_events(replica, *shuffled[start : start + 40])

        await asyncio.gather(
            *(record_in_batches(item, rng.sample(outcomes, len(outcomes))) for item in replicas)
        )
    return api, expected


def generate_queries(expected, count):
    rng = random.Random(3)
    for _ in range(count):
        sample = rng.choice(expected)
        names = rng.sample(FILTERS, rng.randint(0, 3))
        filters = {n: v for n in names if (v := rng.choice([sample] * 5 + [rng.choice(expected)])[n])}
        times = sorted(rng.choice(expected)["accepted_at"] for _ in range(2))
        span = {name: at for name, at in zip(("since", "until"), times, strict=True) if rng.random() < 0.4}
        matches = [
            item
            for item in expected
            if all(item[name] == value for name, value in filters.items())
            and item["accepted_at"] >= span.get("since", item["accepted_at"])
            and ("until" not in span or item["accepted_at"] < span["until"])
        ]
        yield filters | {name: at.isoformat() for name, at in span.items()}, matches


def count_by(matches, outer, inner="status"):
    groups = defaultdict(Counter)
    for item in matches:
        if item[inner]:
            groups[outer(item) if callable(outer) else item[outer]][item[inner]] += 1
    return groups


async def test_random_filters_list_matching_messages_newest_first(history):
    api, expected = history
    for filters, matches in generate_queries(expected, 150):
        messages = await list_all(api, limit=len(matches) // 3 + 1, **filters)
        assert [item["id"] for item in messages] == [item["id"] for item in matches], filters


async def test_counts_are_exact_for_random_filters_after_redelivery_to_two_replicas(history):
    api, expected = history
    formats = {"minute": "%Y-%m-%dT%H:%M:00Z", "hour": "%Y-%m-%dT%H:00:00Z", "day": "%Y-%m-%dT00:00:00Z"}
    for number, (filters, matches) in enumerate(generate_queries(expected, 150)):
        bucket = [None, *formats][number % 4]
        stats = await get_json(api, "/v1/stats", **filters, **{"bucket": bucket} if bucket else {})
        assert stats["counts"] == Counter(item["status"] for item in matches), filters
        assert stats["reasons"] == count_by(matches, "status", "reason")
        for dimension in "channel", "workflow", "provider":
            assert stats[f"{dimension}s"] == count_by(matches, dimension)
        if bucket:
            periods = count_by(matches, lambda item, form=formats[bucket]: item["accepted_at"].strftime(form))
            assert [(item["start"], item["counts"]) for item in stats["buckets"]] == sorted(periods.items())


async def test_trigger_stats_count_each_recipient_once_on_any_lane(history):
    api, expected = history
    runs = count_by(expected, "run_id")
    for trigger in {item["trigger_id"] for item in expected}:
        recipient_counts = Counter(
            get_best_status(statuses) for run, statuses in runs.items() if run.startswith(trigger)
        )
        assert (await api.get("/v1/stats", trigger_id=trigger))["people"] == recipient_counts


@pytest.mark.parametrize("lane", ["normal", "bulk"])
async def test_recipient_is_counted_under_best_status_of_any_channel(ledger_api, lane):
    trigger = ids.generate_id()
    ana, ben, cy, dee = (
        build_envelope(ledger_api, trigger, name, lane=lane) for name in ("ana", "ben", "cy", "dee")
    )
    by_sms = [
        build_envelope(ledger_api, trigger, name, 1, lane=lane, channel="sms") for name in ("ana", "ben")
    ]
    await record_events(
        ledger_api,
        build_outcome(ana, 2, "failed"),
        build_outcome(ben, 1, "skipped"),
        build_run_report(cy, 1, "running"),
    )
    await record_events(
        ledger_api,
        build_outcome(by_sms[0], 2, "sent"),
        build_outcome(by_sms[1], 1, "queued"),
        build_run_report(dee, 1, "cancelled"),
    )
    stats = await ledger_api.get("/v1/stats", trigger_id=trigger)
    assert stats["people"] == {"sent": 1, "queued": 1, "held": 1, "cancelled": 1}
    assert stats["counts"] == {"failed": 1, "skipped": 1, "sent": 1, "queued": 1}


def test_status_precedence_covers_every_status():
    assert set(STATUS_PRECEDENCE) == {*get_args(Status), *get_args(RunStatus)}


@given(st.lists(st.integers(0, 8 * DAY * 1000), min_size=2, max_size=2, unique=True))
def test_time_range_split_has_no_gaps_and_short_unaligned_remainders(offsets):
    since, until = (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(milliseconds=ms) for ms in sorted(offsets))
    parts = list(split_time_range(since, until, (DAY, HOUR, MINUTE)))
    assert (parts[0][1], parts[-1][2]) == (since, until)
    assert all(one[2] == other[1] for one, other in pairwise(parts))
    assert sum((end - start).total_seconds() for period, start, end in parts if not period) < 2 * MINUTE
    assert all(start.timestamp() % p == end.timestamp() % p == 0 for p, start, end in parts if p)
