"""A seeded property: for random definitions, recipients and events, the services do what `simulate` predicts.

The test clock moves in ticks of a little over an hour. Every timer lasts whole hours, and every window 90
minutes, so no result depends on how long the services take.
"""

import os
import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import count

import asyncpg
import pytest

from tests.cli.simulation.support import (
    build_event,
    build_template,
    build_workflow,
    save_definitions,
    simulate_counts,
    write_definitions,
    write_events,
)
from tests.support.stack import run_stack, wait_until
from tocsin_cli.server.runner import SERVICES

SEEDS = os.environ.get("SIMULATION_SEEDS", "3").split(",")
START, TICK, EVENT_TICKS = datetime(2031, 3, 4, 8, 1, tzinfo=UTC), timedelta(minutes=62), 3
WORKFLOW_COUNT = 24
RECIPIENTS = [f"user{number}" for number in range(8)]
CHANNELS = ["email", "sms", "in_app", "push"]
DECISIONS = {"digested": "digest", "failed": "fail", "sent": "send", "delivered": "send"}

QUEUES = [
    *(f"tocsin_{service}.outbox WHERE id <> ALL($2)" for service in SERVICES),
    "tocsin_ingestion.fan_outs",
    "tocsin_renderer.render_queue",
    "tocsin_sender.deliveries",
    "tocsin_scheduler.invalidations WHERE scan_table IS NOT NULL",
    *(f"tocsin_scheduler.{table} WHERE due_at <= $1" for table in ("runs", "holds", "batches")),
]
# One statement reads one snapshot, and an outbox row is published only after its consumers have committed.
IS_IDLE = f"SELECT NOT ({' OR '.join(f'EXISTS (SELECT FROM {queue})' for queue in QUEUES)})"


@pytest.fixture(scope="module")
async def stack(postgres):
    """Separate services, so that no other test's rows keep them busy."""
    async with run_stack(postgres) as stack:
        yield stack


def generate_channel_step(rng, refs):
    step = {"ref": f"step{len(refs)}", "channel": rng.choice(CHANNELS)}
    conditions = ["data.size > 3", "recipient.attributes.plan == 'pro'", "data.note > 1"]
    conditions += [f"steps.{ref}.status == 'skipped'" for ref in refs[:1]]
    conditions += [f"not steps.{ref}.read" for ref in refs[:1]]
    refs.append(step["ref"])
    match rng.randrange(8):
        case 0 | 1:
            step["if"] = rng.choice(conditions)
        case 2:
            step |= {"channel": "email", "to": "workspace"}
        case 3:
            statuses = rng.choice([["skipped", "suppressed"], ["failed"]])
            step["fallback"] = {"on": statuses, "within": "90m", "steps": [{"channel": "in_app"}]}
    return step


def generate_steps(rng):
    refs, steps = [], []
    match rng.randrange(5):
        case 0:
            steps += [{"throttle": {"window": "90m", "limit": rng.randint(1, 2)}}]
        case 1:
            steps += [{"batch": {"window": rng.choice(["1h", "2h"]), "key": "data.size > 2"}}]
    steps += [generate_channel_step(rng, refs) for _ in range(rng.randint(0, 2))]
    match rng.randrange(7):
        case 0 | 1 | 2:
            steps += [{"delay": rng.choice(["1h", "2h"])}]
        case 3:
            steps += [
                {"wait_for": {"event": "paid", "key": "data.size", "event_key": "data.size", "timeout": "1h"}}
            ]
    if rng.random() < 0.3:
        condition = rng.choice(["data.size > 2", "recipient.attributes.plan == 'pro'"])
        cases = [[generate_channel_step(rng, refs)] for _ in range(2)]
        if cases[0][0]["ref"] in cases[1][0].get("if", ""):  # A step cannot read another case's result.
            del cases[1][0]["if"]
        return [*steps, {"branch": [{"if": condition, "steps": cases[0]}, {"steps": cases[1]}]}]
    return [*steps, generate_channel_step(rng, refs)]


def generate_definitions(rng):
    for number in range(WORKFLOW_COUNT):
        key = f"flow{number}"
        rule = {
            "subjects": "['task:' ~ data.size]",
            "cancellation_key": "data.key",
            "replace": "data.replace",
        }
        rule |= rng.choice([{}, {}, {"if": "data.size != 1"}, {"exclude": "'user0'"}])
        fields = {"cancel_events": [{"type": f"{key}.cancel", "cancellation_key": "data.key"}]}
        options = [{"digest": "hourly"}, {"marketing": True}, {"urgent": True}, {"expires_after": "90m"}]
        fields |= rng.choice([{}, {}, {"stop_on_read": True}, *options])
        if number % 6:
            yield build_workflow(key, *generate_steps(rng), rule=rule, **fields)
            yield build_template(key, **rng.choice([{}, {}, {"sms": {"text": "{{ note }}"}}]))
            yield {"kind": "category", "key": key, "required": rng.random() < 0.15}
            continue
        # Which message reaches a cap first is a race, so the capped messages differ in nothing else.
        yield build_workflow(key, "email", "in_app", rule=rule, **fields)
        yield build_template(key)
        cap = {"limit": 1, "window": "90m", "channels": ["email"], "overflow": rng.choice(["skip", "digest"])}
        yield {"kind": "category", "key": key, "cap": cap}


async def create_recipients(api, rng):
    await api.patch("/v1/settings", {"digest_time": "12:00"})
    await api.put("/v1/workspaces/north", {"email": "north@example.test"})
    await api.put("/v1/workspaces/south", {"parent": "north"})
    await api.put("/v1/workspaces/north/preferences", {"channels": {"push": False}})
    for id in RECIPIENTS:
        fields = {
            "workspace": rng.choice([None, "north", "south"]),
            "attributes": {"plan": rng.choice(["pro", "free"])},
        }
        await api.create_recipient(id, **fields, **rng.choice([{}, {}, {"phone": None}]))
        preferences = [
            {"channels": {rng.choice(CHANNELS): False}},
            {"quiet_hours": {"start": "09:00", "end": "11:00"}},
            {"marketing": {"email": True, "sms": True}},
            {"digest": "hourly"},
        ]
        chosen = {name: value for entry in rng.sample(preferences, 2) for name, value in entry.items()}
        await api.put(f"/v1/recipients/{id}/preferences", chosen)
        await api.put(f"/v1/recipients/{id}/mutes/task:{rng.randrange(12)}", None)
        if rng.random() < 0.7:
            await api.post(f"/v1/recipients/{id}/devices", {"token": id})
    await api.post("/v1/suppressions", {"channel": "email", "address": "user1@example.test"})
    await api.post("/v1/audiences/team/members", {"recipients": rng.sample(RECIPIENTS, 3)})


def generate_events(rng):
    """Yield the events of each tick. A cancel names an earlier tick's trigger, so that there is no race."""
    keys, numbers = [], count()
    for tick in range(EVENT_TICKS):
        time, events, earlier_keys = (START + tick * TICK).isoformat(), [], rng.sample(keys, len(keys) // 4)
        keys = [entry for entry in keys if entry not in earlier_keys]
        for workflow, key in earlier_keys[::2]:
            events.append(build_event(f"{workflow}.cancel", time, key=key))
        new_keys = [
            (f"flow{number % WORKFLOW_COUNT}", f"key{next(numbers)}") for number in range(2 * WORKFLOW_COUNT)
        ]
        for workflow, key in [*earlier_keys[1::2], *new_keys]:
            targets = [{"audience": "team"}, {"id": "guest", "email": "guest@example.test"}, "nobody"]
            to = [rng.choice(RECIPIENTS[:3]), rng.choice([*RECIPIENTS, *targets])]
            data = {"size": rng.randrange(6), "key": key, "replace": (workflow, key) in earlier_keys}
            events.append(build_event(workflow, time, to=to, **data, **rng.choice([{}, {"note": "Hi"}])))
        keys += new_keys
        yield [*events, *rng.sample(events, 3)]


async def send_events(api, events_by_tick):
    """Send the events, and move the clock until no message is pending."""
    database = await asyncpg.connect(api.stack.settings.database_url)

    async def is_idle(until=None):
        published_ids = [id for runtime in api.stack.runtimes.values() for id in runtime.outbox._published]
        return await database.fetchval(IS_IDLE, until or api.stack.host.clock.now(), published_ids)

    try:
        for tick in range(24):
            api.stack.set_clock((START + tick * TICK).isoformat())
            await wait_until(is_idle, 40)
            if tick < EVENT_TICKS:
                await api.post("/v1/events", events_by_tick[tick])
                await wait_until(is_idle, 40)
            elif await is_idle(START + 24 * TICK):
                return
    finally:
        await database.close()


async def count_messages(api):
    counts, page = Counter(), {"next": None}
    while True:
        page = await api.get("/v1/messages", limit=1000, **({"cursor": page["next"]} if page["next"] else {}))
        for message in page["items"]:
            assert message["status"] not in ("held", "queued", "retrying"), message
            decision = DECISIONS.get(message["status"], "skip")
            accepted_at, updated_at = (
                datetime.fromisoformat(message[name]) for name in ("accepted_at", "updated_at")
            )
            if decision == "send" and updated_at - accepted_at > TICK / 2:
                decision = "hold"
            if message["workflow"] != "tocsin.digest":
                counts[message["workflow"], message["channel"], decision] += 1
        if not page["next"]:
            return counts


@pytest.mark.parametrize("seed", SEEDS)
async def test_services_do_what_simulate_predicts(api, run_cli, seed):
    rng = random.Random(seed)
    api.stack.set_clock(START.isoformat())
    await create_recipients(api, rng)
    definitions, events_by_tick = [*generate_definitions(rng)], [*generate_events(rng)]
    write_definitions(*definitions)
    write_events(event for events in events_by_tick for event in events)
    _, predicted = await simulate_counts(run_cli)
    await save_definitions(run_cli, *definitions)
    await send_events(api, events_by_tick)
    actual = await count_messages(api)

    # Each predicted message has its decision, and `depends` accounts for all other messages.
    missing, unpredicted = Counter(predicted) - actual, actual - Counter(predicted)
    assert {key: number for key, number in missing.items() if key[2] != "depends"} == {}
    excess = Counter((workflow, channel, "depends") for workflow, channel, _ in unpredicted.elements())
    assert excess - missing == {}
    assert {decision for _, _, decision in predicted} == {"send", "hold", "digest", "skip", "fail", "depends"}
    assert missing.total() < actual.total() / 3
    # The saved definitions now predict the same, although the real messages count towards the caps.
    assert await simulate_counts(run_cli) == [predicted, predicted]
