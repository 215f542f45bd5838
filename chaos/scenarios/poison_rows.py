"""Corrupts one row for each background task, while the same tasks process other tenants' traffic."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from signal import SIGTERM
from typing import Any, NamedTuple

from chaos.checker import PENDING_STATUSES
from chaos.experiment import Experiment, print_progress
from chaos.faults.catalog import stop_processes
from chaos.infrastructure.mock_providers import THROTTLED_PATH
from chaos.polling import poll_until
from chaos.tenants import INBOX_RECIPIENTS, ChaosTenant, create_tenant

_TIMEOUT_SECONDS = 60
_RECIPIENT = INBOX_RECIPIENTS[0]
_GARBAGE = r"'\xff00fe'::bytea"
_WEBHOOK = {"channel": "webhook", "template": "note"}
_INSERT_UNDELETABLE_ROW = """
CREATE FUNCTION tocsin_renderer.reject_delete() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN RAISE 'poison row'; END $$;
CREATE TRIGGER reject_delete BEFORE DELETE ON tocsin_renderer.processed_events FOR EACH ROW
WHEN (OLD.deduplication_key = 'poison')
EXECUTE FUNCTION tocsin_renderer.reject_delete();
INSERT INTO tocsin_renderer.processed_events (deduplication_key, at) VALUES ('poison', '2000-01-01Z')
"""

type Preparation = Callable[[Experiment, ChaosTenant], Awaitable[None]]


async def _send_trigger(experiment: Experiment, tenant: ChaosTenant, workflow: str) -> None:
    data = {"ref": "poison", "to": _RECIPIENT}
    trigger = {"workflow": workflow, "to": [_RECIPIENT], "data": data, "idempotency_key": workflow}
    await tenant.call("POST", "/v1/trigger", trigger)


async def _start_run(experiment: Experiment, tenant: ChaosTenant, first_step: dict[str, Any]) -> None:
    await tenant.call("PUT", "/v1/workflows/waiting", {"steps": [first_step, _WEBHOOK]})
    await _send_trigger(experiment, tenant, "waiting")


async def _start_fetch(experiment: Experiment, tenant: ChaosTenant) -> None:
    await _start_run(
        experiment,
        tenant,
        {"fetch": {"url": f"{experiment.providers.url}/{tenant.name}/{THROTTLED_PATH}", "as": "x"}},
    )


async def _hold_digest_item(experiment: Experiment, tenant: ChaosTenant) -> None:
    await tenant.call(
        "PATCH", "/v1/settings", {"digest_time": f"{datetime.now(UTC) + timedelta(hours=12):%H:%M}"}
    )
    await _send_trigger(experiment, tenant, "digested")


async def _change_preferences(experiment: Experiment, tenant: ChaosTenant) -> None:
    await tenant.call("PATCH", f"/v1/recipients/{_RECIPIENT}/preferences", {"digest": "off"})


async def _start_retrying_delivery(experiment: Experiment, tenant: ChaosTenant) -> None:
    await tenant.set_address(
        _RECIPIENT, "webhook", f"{experiment.providers.url}/{tenant.name}/{THROTTLED_PATH}"
    )
    await _send_trigger(experiment, tenant, "plain")


async def _start_campaign(experiment: Experiment, tenant: ChaosTenant, **fields: str) -> None:
    campaign = {"workflow": "plain", "audience": "everyone", "data": {"ref": "poison"}, "marketing": False}
    await tenant.call("PUT", "/v1/campaigns/poison", campaign | fields)
    await tenant.call("POST", "/v1/campaigns/poison/start")


async def _configure_centrifugo(experiment: Experiment, tenant: ChaosTenant) -> None:
    await tenant.call("PUT", "/v1/centrifugo", {"url": experiment.providers.url, "api_key": "chaos"})


async def _skip_step(experiment: Experiment, tenant: ChaosTenant) -> None:
    return


class _PoisonRowCase(NamedTuple):
    task: str
    prepare: Preparation
    """Creates the valid row that `corruption` modifies, through the API."""
    corruption: str
    """SQL that corrupts the row of tenant $1 and makes it due. It is repeated until it affects a row."""
    activate: Preparation = _skip_step
    """Makes the task read the corrupt row, for a task that does not select rows by due time."""
    topic: str | None = None
    """The `topic` of the expected failure queue entry. Set only if the corrupt row belongs to no tenant."""


def _build_run_corruption_sql(table: str) -> str:
    return f"""
        WITH run AS (
            UPDATE tocsin_scheduler.runs SET state = {_GARBAGE}
            WHERE tenant = $1 AND EXISTS (SELECT FROM tocsin_scheduler.{table} WHERE tenant = $1)
            RETURNING tenant)
        UPDATE tocsin_scheduler.{table} SET due_at = now() WHERE tenant IN (SELECT tenant FROM run)"""


_CASES = (
    _PoisonRowCase(
        "scheduler timers: runs",
        partial(_start_run, first_step={"delay": "1h"}),
        f"UPDATE tocsin_scheduler.runs SET state = {_GARBAGE}, due_at = now() WHERE tenant = $1",
    ),
    _PoisonRowCase(
        "scheduler timers: holds",
        _hold_digest_item,
        f"""UPDATE tocsin_scheduler.holds SET record = {_GARBAGE}, digest = NULL, due_at = now()
            WHERE tenant = $1""",
    ),
    _PoisonRowCase(
        "scheduler timers: digests",
        _hold_digest_item,
        f"UPDATE tocsin_scheduler.holds SET record = {_GARBAGE}, due_at = now() WHERE tenant = $1",
    ),
    _PoisonRowCase(
        "scheduler timers: batches",
        partial(_start_run, first_step={"batch": {"window": "1h"}}),
        _build_run_corruption_sql("batches"),
    ),
    _PoisonRowCase(
        "scheduler timers: invalidations",
        _change_preferences,
        f"""UPDATE tocsin_scheduler.invalidations SET body = '[]', scan_table = 'holds' WHERE id = (
                SELECT max(id) FROM tocsin_scheduler.invalidations
                WHERE tenant = $1 AND recipient = '{_RECIPIENT}')""",
    ),
    _PoisonRowCase("fetch worker", _start_fetch, _build_run_corruption_sql("fetches")),
    _PoisonRowCase(
        "sender dispatcher",
        _start_retrying_delivery,
        f"""UPDATE tocsin_sender.deliveries
            SET delivery = {_GARBAGE}, state = 'ready', due_at = NULL, approved_at = extract(epoch FROM now())
            WHERE tenant = $1 AND state = 'waiting'""",
    ),
    _PoisonRowCase(
        "sender timers",
        _start_retrying_delivery,
        """UPDATE tocsin_sender.deliveries SET retry_state = '[1]', due_at = NULL, expires_at = now()
           WHERE tenant = $1 AND state = 'waiting'""",
    ),
    _PoisonRowCase(
        "campaign scheduler",
        partial(_start_campaign, cron="0 0 1 1 *"),
        "UPDATE tocsin_ingestion.campaigns SET body = '{}', next_at = now() WHERE tenant = $1",
    ),
    _PoisonRowCase(
        "fan-out",
        partial(_start_campaign, rate="1/h"),
        f"""UPDATE tocsin_ingestion.fan_outs SET cursors = {_GARBAGE}, due_at = now()
            WHERE tenant = $1
            AND tenant IN (SELECT tenant FROM tocsin_ingestion.campaigns WHERE started > 0)""",
    ),
    _PoisonRowCase(
        "render queue",
        _skip_step,
        f"""INSERT INTO tocsin_renderer.render_queue (tenant, priority, id, recipient, request, due_at)
            VALUES ($1, 1, 'poison', '{_RECIPIENT}', {_GARBAGE}, now())""",
    ),
    _PoisonRowCase(
        "outbox",
        _skip_step,
        # The id is that of a row from 2 seconds ago, so the next outbox scan reads it before the live rows.
        f"""INSERT INTO tocsin_policy.outbox (lane, id, lease_until, records)
            VALUES ('normal', ((extract(epoch FROM now()) - 1700000002) * 1000)::bigint << 22, now(),
                    {_GARBAGE} || convert_to($1, 'utf8'))""",
        topic="outbox",
    ),
    _PoisonRowCase(
        "Centrifugo publisher",
        _configure_centrifugo,
        f"UPDATE tocsin_inbox.mirrors SET api_key = {_GARBAGE} WHERE tenant = $1",
        activate=partial(_send_trigger, workflow="everywhere"),
    ),
)


async def _corrupt_row(experiment: Experiment, case: _PoisonRowCase, tenant: ChaosTenant) -> None:
    await case.prepare(experiment, tenant)
    async with experiment.deployment.connect_database() as database:

        async def is_corrupted() -> bool:
            return not (await database.execute(case.corruption, tenant.name)).endswith(" 0")

        if not await poll_until(_TIMEOUT_SECONDS, is_corrupted, interval=0.25):
            raise TimeoutError(f"{case.task}: no row to corrupt appeared within {_TIMEOUT_SECONDS} s")
    await case.activate(experiment, tenant)


async def _wait_for_failures(experiment: Experiment, case: _PoisonRowCase, tenant: ChaosTenant) -> list[Any]:
    failures: list[Any] = []
    field, expected = ("topic", case.topic) if case.topic else ("tenant", tenant.name)

    async def is_listed() -> bool:
        queue = experiment.api.iterate_items(experiment.deployment.admin_key, "/v1/failures")
        failures[:] = [failure async for failure in queue if failure[field] == expected]
        # A corrupt delivery is listed as a failed message, which only the tenant's key can read.
        failures.extend(
            [
                failure
                async for failure in experiment.api.iterate_items(tenant.key, "/v1/failures", "&kind=message")
            ]
        )
        return bool(failures)

    await poll_until(_TIMEOUT_SECONDS, is_listed, interval=1)
    return failures


async def _discard_failures(
    experiment: Experiment, case: _PoisonRowCase, tenant: ChaosTenant, failures: list[Any]
) -> None:
    """Discard `failures`, and check that no message of `tenant` remains pending."""
    for failure in failures:
        key = tenant.key if failure["kind"] == "message" else experiment.deployment.admin_key
        await experiment.api.resolve_failure(key, failure["id"], "discard")

    async def is_final() -> bool:
        return not PENDING_STATUSES.intersection((await tenant.call("GET", "/v1/stats"))["counts"])

    if not await poll_until(_TIMEOUT_SECONDS, is_final, interval=1):
        experiment.add_violation(
            "unfinished", f"{case.task}: a message of {tenant.name} is pending after the discard"
        )


async def _create_tenant(experiment: Experiment) -> ChaosTenant:
    """Create a tenant for one poison row case. The guarantee checker does not verify this tenant."""
    return await create_tenant(
        experiment.api, experiment.providers, f"p{secrets.token_hex(4)}", "smtp", INBOX_RECIPIENTS
    )


async def _run_case(experiment: Experiment, case: _PoisonRowCase, tenant: ChaosTenant) -> None:
    await _corrupt_row(experiment, case, tenant)
    experiment.result.faults[f"Poison row: {case.task}"] += 1
    if not (failures := await _wait_for_failures(experiment, case, tenant)):
        experiment.add_violation(
            "lost", f"{case.task}: the poison row of {tenant.name} is not in the failure queue"
        )
        return
    locations = ", ".join(
        f"{failure['service']} {failure['table'] or failure['topic'] or failure['kind']}"
        for failure in failures
    )
    print_progress(f"{experiment.result.name}: {case.task} is in the failure queue ({locations})")
    await _discard_failures(experiment, case, tenant, failures)


async def _corrupt_source(experiment: Experiment, tenant: ChaosTenant) -> None:
    """Corrupt the source row of `tenant`, then repair it.

    A corrupt source is not dead-lettered. /healthz must name it, and the records on its topic must be
    delivered after the repair.
    """
    await experiment.topics.add_source(tenant)

    async def is_reported() -> bool:
        ports = experiment.deployment.ports["ingestion"].values()
        return all([tenant.name in (await experiment.api.get_probe(port, "/healthz"))[1] for port in ports])

    async def is_sent() -> bool:
        return bool((await tenant.call("GET", "/v1/stats"))["counts"].get("sent"))

    async with experiment.deployment.connect_database() as database:
        # The source reader decodes the row only when it subscribes. Incrementing `generation` makes it
        # subscribe again.
        update = (
            "UPDATE tocsin_ingestion.sources SET body = $2, generation = generation + $3 WHERE tenant = $1"
        )
        body = await database.fetchval(
            "SELECT body FROM tocsin_ingestion.sources WHERE tenant = $1", tenant.name
        )
        await database.execute(update, tenant.name, '{"tenant": []}', 1)
        experiment.result.faults["Poison row: source reader"] += 1
        if not await poll_until(_TIMEOUT_SECONDS, is_reported, interval=1):
            experiment.add_violation("probe", f"/healthz does not name the corrupt source of {tenant.name}")
        await experiment.traffic.publish_event(tenant, is_expected=False, recipients=INBOX_RECIPIENTS)
        await database.execute(update, tenant.name, body, 0)
    if not await poll_until(_TIMEOUT_SECONDS, is_sent, interval=1):
        experiment.add_violation(
            "lost", f"the repaired source of {tenant.name} did not deliver its waiting record"
        )


async def corrupt_cleaner_row(experiment: Experiment) -> None:
    """Insert an expired row that the renderer's cleaner cannot delete.

    The row is not dead-lettered, so /healthz must return 503 until the row can be deleted.
    """
    replica = experiment.deployment.list_replicas("renderer")[0]

    async def has_status(expected: int) -> bool:
        return (await experiment.api.get_probe_statuses("/healthz"))[replica] == expected

    async with experiment.deployment.connect_database() as database:
        await database.execute(_INSERT_UNDELETABLE_ROW)
        experiment.result.faults["Poison row: cleaner"] += 1
        async with stop_processes(
            experiment, [replica], SIGTERM
        ):  # A cleaner runs at startup, and then once a minute.
            pass
        if not await poll_until(_TIMEOUT_SECONDS, partial(has_status, 503), interval=0.5):
            experiment.add_violation("probe", f"the cleaner of {replica} fails, but its /healthz is not 503")
        await experiment.measure_recovery()
        await database.execute("DROP FUNCTION tocsin_renderer.reject_delete CASCADE")
    if not await poll_until(_TIMEOUT_SECONDS, partial(has_status, 200), interval=0.5):
        experiment.add_violation("probe", f"/healthz of {replica} did not return to 200 after the repair")


async def corrupt_task_rows(experiment: Experiment) -> None:
    """Run every poison row case concurrently, each in its own tenant.

    Each background task must skip its corrupt row and continue, so /healthz must return 200 throughout.
    """
    tenants = [await _create_tenant(experiment) for _ in range(len(_CASES) + 1)]
    unhealthy: set[tuple[str, int]] = set()
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(_run_case(experiment, case, tenants.pop())) for case in _CASES]
        tasks.append(group.create_task(_corrupt_source(experiment, tenants.pop())))
        while not all(task.done() for task in tasks):
            statuses = await experiment.api.get_probe_statuses("/healthz")
            if new := {(name, status) for name, status in statuses.items() if status != 200} - unhealthy:
                experiment.add_violation(
                    "probe", f"with poison rows, expected /healthz 200, got {sorted(new)}"
                )
                unhealthy |= new
            await asyncio.wait(tasks, timeout=1)
