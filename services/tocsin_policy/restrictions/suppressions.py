"""The suppression list. It stores keyed hashes of addresses, so entries are retained after an erasure."""

from collections.abc import Iterable, Sequence
from datetime import timedelta

from tocsin.models import policy
from tocsin.models.base import Json
from tocsin_events import ids
from tocsin_events.control import AddressReport
from tocsin_events.opt_outs import SuppressionSaved
from tocsin_policy.restrictions.suppression_patterns import (
    DOMAIN_PREFIX,
    escape_address,
)
from tocsin_policy.tables import SuppressionRow
from tocsin_runtime.audit.recording import Author, ExplicitAuthor, record_change
from tocsin_runtime.background.cleaner import delete_batch
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.runtime import Runtime
from tocsin_runtime.validation.address_masks import mask_address
from tocsin_runtime.validation.phone_forms import list_phone_forms

_VERSION_RETENTION = timedelta(days=90)

_UPSERT_ENTRY = """
INSERT INTO suppressions
    (tenant, id, address_hash, masked, channel, reason, sender, workspace, expires_at, created_at)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)
ON CONFLICT (address_hash, channel, reason, sender, workspace) DO UPDATE SET expires_at = $9 RETURNING *
"""
_DELETE_OPT_OUT = """
DELETE FROM suppressions
WHERE address_hash = ANY($1) AND channel = $2 AND reason = 'opt_out'
    AND sender = ANY($3) AND workspace IS NOT DISTINCT FROM $4
RETURNING *
"""
_DELETE_ENTRY = """
DELETE FROM suppressions WHERE (address_hash, channel, reason, sender, workspace) = ($1, $2, $3, $4, $5)
"""
_SELECT_ENTRY = """
SELECT * FROM suppressions WHERE (address_hash, channel, reason, sender, workspace) = ($1, $2, $3, $4, $5)
"""
_DELETE_BY_ID = "DELETE FROM suppressions WHERE tenant = $1 AND id = $2 RETURNING *"
_ADVANCE_VERSIONS = """
INSERT INTO suppression_versions AS stored (tenant, entry_hash, changed_at)
SELECT $1, entry_hash, $3 FROM unnest($2::bytea[]) AS entry_hash ORDER BY entry_hash
ON CONFLICT (tenant, entry_hash) DO UPDATE SET changed_at = $3 WHERE stored.changed_at <= $3
"""


def hash_address(runtime: Runtime, tenant: str, address: str) -> bytes:
    """Return the keyed hash of `address`, which must be normalized."""
    return runtime.vault.hash("address", tenant, address.casefold())


def build_response(runtime: Runtime, row: SuppressionRow) -> policy.SavedSuppression:
    fields = row.model_dump(include={"id", "channel", "reason", "expires_at", "created_at"})
    # `*@domain` and `*name@domain` have the same mask, so only the hash identifies a domain entry.
    domain_pattern = DOMAIN_PREFIX + row.masked.rpartition("@")[2]
    is_domain = row.address_hash == hash_address(runtime, row.tenant, domain_pattern)
    address = domain_pattern if is_domain else row.masked
    return policy.SavedSuppression(
        **fields, address=address, sender=row.sender or None, workspace=row.workspace or None
    )


def _dump_state(runtime: Runtime, row: SuppressionRow) -> Json:
    return build_response(runtime, row).model_dump(mode="json", exclude={"id", "created_at"})


def _record_deletion(tx: Transaction, author: Author, row: SuppressionRow) -> None:
    before = _dump_state(tx.runtime, row)
    record_change(tx, author, f"suppressions/{row.id}", before, None, address_hash=row.address_hash)


async def _advance_versions(
    tx: Transaction,
    tenant: str,
    address_hashes: Sequence[bytes],
    entry: policy.Suppression | SuppressionRow | SuppressionSaved,
    workspace: str,
    changed_at: int,
) -> bool:
    """Set the version of `entry` to `changed_at` for each of `address_hashes`, and lock the version rows.

    The locks are held until the commit. Return False if any stored version is later than `changed_at`.
    """
    scope = entry.channel, entry.reason, list_phone_forms(entry.sender or "")[0], workspace
    entry_hashes = [
        tx.runtime.vault.hash("suppression", address_hash.hex(), *scope) for address_hash in address_hashes
    ]
    return await tx.execute(_ADVANCE_VERSIONS, tenant, entry_hashes, changed_at) == len(entry_hashes)


async def _upsert_entry(
    tx: Transaction, author: Author, entry: policy.Suppression, workspace: str
) -> SuppressionRow:
    """Add `entry`, or change its expiry. The caller must hold the lock from `_advance_versions`."""
    address_hash = hash_address(tx.runtime, author.tenant, entry.address)
    identity = author.tenant, ids.generate_id(), address_hash, mask_address(entry.address)
    scope = entry.channel, entry.reason, entry.sender or "", workspace
    previous = await tx.fetchrow(_SELECT_ENTRY, address_hash, *scope)
    row = SuppressionRow(**(await tx.fetch(_UPSERT_ENTRY, *identity, *scope, entry.expires_at, tx.now))[0])
    before = _dump_state(tx.runtime, SuppressionRow(**previous)) if previous else None
    after = _dump_state(tx.runtime, row)
    record_change(tx, author, f"suppressions/{row.id}", before, after, address_hash=address_hash)
    return row


def _emit_saved_entry(tx: Transaction, row: SuppressionRow, changed_at: int, *, is_removed: bool) -> None:
    """Record the change outside the database, so that a restore cannot undo it."""
    if tx.runtime.settings.kafka.bootstrap_servers:  # The in-process bus retains no records.
        tx.emit(SuppressionSaved(**row.model_dump(), changed_at=changed_at, is_removed=is_removed))


async def add_entry(tx: Transaction, author: Author, entry: policy.Suppression) -> SuppressionRow:
    tenant, changed_at = author.tenant, ids.get_current_timestamp()
    await _advance_versions(
        tx, tenant, [hash_address(tx.runtime, tenant, entry.address)], entry, "", changed_at
    )
    row = await _upsert_entry(tx, author, entry, "")
    _emit_saved_entry(tx, row, changed_at, is_removed=False)
    return row


async def apply_report(tx: Transaction, report: AddressReport, entry: policy.Suppression) -> None:
    """Add `entry`, or remove it if `report` is an opt-in. Do nothing if `entry` changed after `report.at`."""
    tenant, workspace = report.tenant, report.workspace or ""
    forms = [entry.address] if entry.reason == "bounce" else list_phone_forms(entry.address)
    hashes = [hash_address(tx.runtime, tenant, form) for form in forms]
    # A report without `at` was emitted by version 0.1.0, so it is older than every change that is recorded in
    # `suppression_versions`.
    if not await _advance_versions(tx, tenant, hashes, entry, workspace, report.at or 0):
        return
    author = ExplicitAuthor(tenant, f"provider:{report.provider}" if report.provider else "provider")
    if report.report_type == "opt_in":
        senders = list_phone_forms(report.sender or "")
        for deleted in await tx.fetch(_DELETE_OPT_OUT, hashes, report.channel, senders, workspace):
            _record_deletion(tx, author, SuppressionRow(**deleted))
    else:
        await _upsert_entry(tx, author, entry, workspace)


async def remove_entry(tx: Transaction, author: Author, row: SuppressionRow) -> None:
    changed_at = ids.get_current_timestamp()
    await _advance_versions(tx, row.tenant, [row.address_hash], row, row.workspace, changed_at)
    if deleted := await tx.fetchrow(_DELETE_BY_ID, row.tenant, row.id):
        _record_deletion(tx, author, SuppressionRow(**deleted))
    _emit_saved_entry(tx, row, changed_at, is_removed=True)


async def handle_saved_suppressions(tx: Transaction, events: list[SuppressionSaved]) -> None:
    """Repeat the additions and removals that a restored database lacks."""
    # Sort the events, so that concurrent batches lock the versions in the same order.
    for event in sorted(events, key=lambda event: (event.address_hash, event.channel, event.reason)):
        hashes, scope = [event.address_hash], (event.channel, event.reason, event.sender, event.workspace)
        if not await _advance_versions(tx, event.tenant, hashes, event, event.workspace, event.changed_at):
            continue
        if event.is_removed:
            await tx.execute(_DELETE_ENTRY, event.address_hash, *scope)
        else:
            identity = event.tenant, event.id, event.address_hash, event.masked
            await tx.execute(_UPSERT_ENTRY, *identity, *scope, event.expires_at, event.created_at)


def hash_addresses(runtime: Runtime, tenant: str, addresses: Iterable[str]) -> list[bytes]:
    """Return the hash of each form under which one of `addresses` can be suppressed."""
    forms = [form for address in addresses for form in list_phone_forms(escape_address(address))]
    return [hash_address(runtime, tenant, form) for form in forms]


async def redact_addresses(tx: Transaction, hashes: Sequence[bytes]) -> None:
    """Remove the masked addresses from the entries that have one of `hashes`."""
    await tx.execute("UPDATE suppressions SET masked = '***' WHERE address_hash = ANY($1)", hashes)


async def delete_expired_suppressions(tx: Transaction) -> int:
    cutoff = ids.get_current_timestamp() - _VERSION_RETENTION // timedelta(microseconds=1)
    version_count = await delete_batch(tx, "suppression_versions", "changed_at < $1", cutoff)
    return version_count + await delete_batch(tx, "suppressions", "expires_at < $1", tx.now)
