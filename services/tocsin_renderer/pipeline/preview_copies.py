"""Removes from a preview the `cc` and `bcc` addresses that policy would remove from a real email.

Any replica of the renderer can consume policy's response, so it reaches the request through a table.
"""

import asyncio
import time

from tocsin.models.content import Content
from tocsin_events import ids
from tocsin_events.copy_lookups import CopyLookup, CopyLookupResult, format_omitted_copies_warning
from tocsin_events.envelope import Envelope
from tocsin_runtime.background.cleaner import delete_batch
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.http.problems import build_unavailable_error
from tocsin_runtime.runtime import Runtime

LOOKUP_TIMEOUT_SECONDS = 5.0
_POLL_SECONDS = 0.025

_INSERT_RESULT = "INSERT INTO copy_lookup_results VALUES ($1, $2, $3, now()) ON CONFLICT DO NOTHING"
_DELETE_RESULT = "DELETE FROM copy_lookup_results WHERE (tenant, id) = ($1, $2) RETURNING omitted_indexes"


async def omit_suppressed_copies(
    runtime: Runtime, envelope: Envelope, content: Content, warnings: list[str]
) -> tuple[Content, list[str]]:
    """Return `content` without the copies that policy omits, and `warnings` with the sender's warning."""
    if not (copies := content.list_copies()):
        return content, warnings
    lookup = CopyLookup(tenant=envelope.tenant, id=ids.generate_id(), envelope=envelope, copies=copies)
    if not (omitted := [copies[index] for index in await _fetch_omitted_indexes(runtime, lookup)]):
        return content, warnings
    return content.exclude_copies(omitted), [*warnings, format_omitted_copies_warning(len(omitted))]


async def _fetch_omitted_indexes(runtime: Runtime, lookup: CopyLookup) -> list[int]:
    async with runtime.transaction() as tx:
        tx.emit(lookup)
    deadline = time.monotonic() + LOOKUP_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
        indexes: list[int] | None = await runtime.db.fetchval(_DELETE_RESULT, lookup.tenant, lookup.id)
        if indexes is not None:
            return indexes
    raise build_unavailable_error(
        f"the policy service did not check `cc` and `bcc` in {LOOKUP_TIMEOUT_SECONDS:g} seconds; try again"
    )


async def store_lookup_results(tx: Transaction, results: list[CopyLookupResult]) -> None:
    for result in results:
        await tx.execute(_INSERT_RESULT, result.tenant, result.id, result.omitted_indexes)


async def delete_unread_lookup_results(tx: Transaction) -> int:
    """Delete the results that were redelivered, or that arrived after their request had ended."""
    return await delete_batch(tx, "copy_lookup_results", "created_at < now() - interval '1 minute'")
