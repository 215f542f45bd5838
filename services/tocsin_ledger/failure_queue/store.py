"""Maintains the `failures` table. It is only an index: the service that failed stores the payload."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from tocsin.models.messages import Action
from tocsin_events import ids
from tocsin_events.control import FailureActionRequest
from tocsin_events.outcomes import DELIVERED_SEQUENCE, Outcome
from tocsin_ledger.tables import AuditRow, FailureRow, LedgerEntry
from tocsin_ledger.write.fold import AppliedReport, get_latest_value, parse_history
from tocsin_ledger.write.status_publisher import is_about_erased_recipient
from tocsin_runtime.audit.recording import ExplicitAuthor, record_change
from tocsin_runtime.database.queries import transpose_rows
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.errors import sanitize_text
from tocsin_runtime.security.tokens import Credential

NOT_INTERNAL_LOSS = "(kind <> 'loss' OR tenant <> '')"
"""An SQL condition that excludes losses on internal topics from bulk actions and retention.

Deleting such a failure would leave the messages that it affects pending.
"""

_DELETE_FAILURES = """
DELETE FROM failures WHERE ctid = ANY(ARRAY(
    SELECT (SELECT ctid FROM failures WHERE tenant = batch.tenant AND id = batch.id)
    FROM unnest($1::text[], $2::text[]) AS batch (tenant, id)))
"""


def emit_failure_action(tx: Transaction, action: Action, tenant: str, id: str, service: str | None) -> None:
    """Ask `service` to retry or discard the payload of failure `id`. Do nothing if `service` is None."""
    if service:
        tx.emit(
            FailureActionRequest(
                tenant=tenant, id=id, service=service, action=action, request_id=ids.generate_id()
            )
        )


async def _insert_rows(tx: Transaction, model: Any, rows: Iterable[dict[str, Any]]) -> None:
    names = list(model.model_fields)
    if records := [[row.get(name) for name in names] for row in rows]:
        await tx.connection.copy_records_to_table(model.__tablename__, records=records, columns=names)


async def update_failure_queue(tx: Transaction, applied_reports: Sequence[AppliedReport[Outcome]]) -> None:
    """Add the messages whose latest outcome is `failed`, and remove those that have a later outcome."""
    changed_entries: dict[tuple[str, str], LedgerEntry] = {}
    for outcome, previous, entry in applied_reports:
        if outcome.sequence < entry.sequence:
            # A delivery receipt has superseded `outcome`, so the payload stored for it will never be retried.
            if entry.sequence >= DELIVERED_SEQUENCE:
                emit_failure_action(tx, "discard", entry.tenant, entry.id, outcome.owner_service)
        elif entry.status == "failed" or (previous and previous.status == "failed"):
            changed_entries[entry.tenant, entry.id] = entry
    if not changed_entries:
        return
    await delete_failures(tx, list(changed_entries))
    rows = []
    for entry in changed_entries.values():
        history = parse_history(entry.history)
        is_failed = entry.status == "failed"
        is_erased = is_failed and await is_about_erased_recipient(tx, entry)
        if is_erased or entry.sequence >= DELIVERED_SEQUENCE:
            emit_failure_action(tx, "discard", entry.tenant, entry.id, get_latest_value(history, "kept_by"))
        if is_failed and not is_erased:
            error, service = sanitize_text(history[-1].get("reason", "")), history[-1].get("kept_by")
            details = {"kind": "message", "service": service, "error": error, "at": entry.updated_at}
            rows.append(entry._asdict() | details)
    await _insert_rows(tx, FailureRow, rows)


async def delete_failures(tx: Transaction, keys: Sequence[tuple[str, str]]) -> None:
    """Delete the failures with the given (tenant, id) `keys`."""
    await tx.execute(_DELETE_FAILURES, *transpose_rows(keys))


def _get_audit_resource(failures: Sequence[Any]) -> str:
    if len(failures) > 1:
        return "failures"
    # A message's id contains a hash of its recipient's id, so the recipient's erasure must delete the entry.
    id, recipient = failures[0]["id"], failures[0]["recipient"]
    return f"recipients/{recipient}/failures/{id}" if recipient else f"failures/{id}"


async def record_failure_action(
    tx: Transaction, action: str, credential: Credential, failures: Sequence[Any]
) -> None:
    """Add a row to `audit` for each of `failures`, and one entry to each of their tenants' audit logs."""
    fields = {"action": action, "key_id": credential.id, "actor": credential.actor, "at": tx.now}
    await _insert_rows(
        tx,
        AuditRow,
        ({**row, **fields, "id": ids.generate_id(), "failure_id": row["id"]} for row in failures),
    )
    failures_by_tenant = defaultdict(list)
    for failure in failures:
        failures_by_tenant[failure["tenant"]].append(failure)
    for tenant, rows in failures_by_tenant.items():
        record_change(tx, ExplicitAuthor(tenant, credential.actor), _get_audit_resource(rows), action=action)


async def apply_failure_action(
    tx: Transaction, action: Action, credential: Credential, where: str, *args: Any
) -> list[Any]:
    """Delete and return the failures that match `where`, emitting `action` and an audit row for each.

    `where` must end in a LIMIT. Locked rows are skipped: another request or a new outcome is removing them.
    """
    failures = await tx.fetch(
        f"""DELETE FROM failures WHERE ctid = ANY(ARRAY(
                SELECT ctid FROM failures WHERE {where} FOR UPDATE SKIP LOCKED)) RETURNING *""",
        *args,
    )
    for failure in failures:
        emit_failure_action(tx, action, failure["tenant"], failure["id"], failure["service"])
    await record_failure_action(tx, action, credential, failures)
    return failures
