"""Builds runs from entries. A run that the scheduler does not advance is derived from its messages."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from tocsin.models.base import Json, Page
from tocsin.models.messages import Message, Run, RunFilter, RunTimelineEntry
from tocsin.models.statuses import PENDING_STATUSES
from tocsin_events import ids
from tocsin_ledger.query import messages
from tocsin_ledger.query.search import EntrySearch, simplify_filters
from tocsin_ledger.query.sql_filters import EntryFilter
from tocsin_ledger.tables import ENTRY_COLUMNS, LedgerEntry
from tocsin_ledger.write.counters import STATUS_PRECEDENCE, get_best_status
from tocsin_ledger.write.fold import RUN_CHANNEL, UNFINISHED_STATUSES, parse_history
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.http.pagination import PageRequest

_MAX_SCANNED_ENTRIES = 5000
"""The maximum number of entries that are scanned for one page."""

# For each run status, the entry statuses to search for. A run with that status has at least one entry with
# one of these statuses.
_STATUS_FILTERS = {
    "running": UNFINISHED_STATUSES,
    "completed": set(STATUS_PRECEDENCE) - UNFINISHED_STATUSES - {"throttled", "batched"},
}

_SELECT_RUN_ENTRIES = f"""
SELECT {ENTRY_COLUMNS} FROM unnest($2::text[]) AS run (run_id), LATERAL (
    SELECT * FROM entries WHERE tenant = $1 AND id >= run_id AND id < run_id || '.' OFFSET 0
) AS entries ORDER BY id DESC
"""


def _derive_status_fields(report: Json | None, run_messages: Sequence[Message]) -> dict[str, Any]:
    """Return a run's status, step, reason and release time, from its last `report` and its messages."""
    fields = ("status", "step", "reason", "release_at")
    if not (report and report["status"] == "running"):
        if pending := next((message for message in run_messages if message.status in PENDING_STATUSES), None):
            return {name: getattr(pending, name) for name in fields} | {"status": "running"}
        if run_messages and not (report and report["status"] != "completed"):
            best_status = get_best_status(message.status for message in run_messages)
            if best_status in ("failed", "cancelled", "expired"):
                final_message = next(message for message in run_messages if message.status == best_status)
                return {name: getattr(final_message, name) for name in fields}
    return {name: (report or {"status": "completed"}).get(name) for name in fields}


def _build_run(entries: Sequence[LedgerEntry], messages_by_id: dict[str, Message]) -> Run:
    first = entries[0]
    history = parse_history(first.history) if first.channel == RUN_CHANNEL else []
    report = history[-1] if history else None
    run_messages = [messages_by_id[entry.id] for entry in entries if entry.channel != RUN_CHANNEL]
    return Run(
        **{name: getattr(first, name) for name in ("workflow", "version", "recipient", "accepted_at")},
        **_derive_status_fields(report, run_messages),
        id=ids.get_run_id(first.id),
        trigger_id=ids.get_trigger_id(first.id),
        workspace=next((entry.workspace for entry in entries if entry.workspace), None),
        merged_into=report.get("merged_into") if report else None,
        updated_at=max(entry.updated_at for entry in entries),
        messages=run_messages,
        detail=report.get("detail") if report else None,
        timeline=[*map(RunTimelineEntry.from_stored, history)],
    )


async def load_runs(db: Queries, tenant: str, run_ids: Sequence[str]) -> list[Run]:
    """Return the runs with `run_ids`, newest first."""
    valid_ids = [id for id in run_ids if len(id) == ids.RUN_ID_LENGTH]
    entries = [LedgerEntry._make(row) for row in await db.fetch(_SELECT_RUN_ENTRIES, tenant, valid_ids)]
    messages_by_id = {
        entry.id: messages.build_message(entry) for entry in entries if entry.channel != RUN_CHANNEL
    }
    return [
        _build_run([*run][::-1], messages_by_id)
        for _, run in groupby(entries, lambda entry: ids.get_run_id(entry.id))
    ]


async def search_runs(db: Queries, tenant: str, filters: RunFilter, pagination: PageRequest) -> Page[Run]:
    """Return a page of the runs that match `filters`, newest first."""
    message_filters = await simplify_filters(
        db, tenant, EntryFilter(**filters.model_dump(exclude={"status"}))
    )
    statuses = _STATUS_FILTERS.get(filters.status, {filters.status}) if filters.status else None
    search, batch_size = (
        EntrySearch(db, tenant, message_filters, statuses, include_runs=True),
        pagination.limit + 1,
    )
    runs: list[Run] = []
    before, scanned_count = pagination.after, 0
    while True:
        entry_ids = await search.find_newest_ids(batch_size, before)
        run_ids = list(dict.fromkeys(map(ids.get_run_id, entry_ids)))
        runs += [run for run in await load_runs(db, tenant, run_ids) if filters.status in (None, run.status)]
        if len(entry_ids) < batch_size or len(runs) > pagination.limit:
            return pagination.build_page(runs, lambda run: run.id, lambda run: run)
        before, scanned_count, batch_size = (
            run_ids[-1],
            scanned_count + batch_size,
            max(batch_size, min(batch_size * 2, 1000)),
        )
        # Return a partial page, with a cursor that continues the scan.
        if scanned_count >= _MAX_SCANNED_ENTRIES:
            return Page(items=runs, next=PageRequest(1, None).build_page([before, before], str, str).next)
