"""Synchronization of recipients with domain events, and erasure of recipients."""

from itertools import groupby

from tocsin.models.channels import ADDRESS_FIELDS
from tocsin_events import ids
from tocsin_events.control import Erasure, ProfileChange
from tocsin_policy.invalidation import emit_policy_changes
from tocsin_policy.recipients import profiles
from tocsin_policy.recipients.awaited import update_awaited_recipients
from tocsin_policy.restrictions import suppressions
from tocsin_runtime.audit.recording import Author, ExplicitAuthor, record_change
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.privacy import erasure


async def _hash_addresses(tx: Transaction, tenant: str, recipient: str) -> list[bytes]:
    profile = await profiles.fetch_profile(tx, tenant, recipient) or {}
    return suppressions.hash_addresses(tx.runtime, tenant, filter(None, map(profile.get, ADDRESS_FIELDS)))


async def start_erasure(tx: Transaction, author: Author, recipient: str, erased_at: int) -> None:
    """Emit an `Erasure` to every service, and also erase the recipient's policy rows in `tx`.

    Erasing them immediately makes the next profile update create a new row.
    """
    hashes = await _hash_addresses(tx, author.tenant, recipient)
    event = Erasure(tenant=author.tenant, recipient=recipient, erased_at=erased_at, address_hashes=hashes)
    await erasure.handle_erasures(tx, [event])
    tx.emit(event)
    record_change(tx, author, "recipients", action="erase")  # The id is personal data too.


async def delete_recipient_rows(tx: Transaction, event: Erasure) -> None:
    await suppressions.redact_addresses(tx, await _hash_addresses(tx, event.tenant, event.recipient or ""))
    await erasure.erase_rows(
        tx,
        event,
        "recipients",
        "preferences",
        "mutes",
        "devices",
        "recipient_direct_send_keys",
        id_column="created_id",
    )
    await erasure.erase_rows(tx, event, "consents", "cap_usages", "awaited_recipients")
    await erasure.erase_rows(tx, event, "workspace_subscribers")
    await erasure.erase_rows(tx, event, "stops", id_column="trigger_id")


async def handle_profile_changes(tx: Transaction, events: list[ProfileChange]) -> None:
    """Apply `events` in id order. Consecutive updates are stored in one batch."""
    created, timing_changed = set(), set()
    sorted_events = sorted(events, key=lambda event: event.id)
    for is_erasure, group in groupby(sorted_events, lambda event: event.action == "erase"):
        if is_erasure:
            for event in group:
                author = ExplicitAuthor(event.tenant, "source")
                await start_erasure(tx, author, event.recipient, ids.get_id_timestamp(event.id))
            continue
        updates = [
            profiles.ProfileUpdate(
                tenant=event.tenant,
                recipient=event.recipient,
                action="create" if event.action == "create" else "upsert",
                fields=event.fields,
                changed_at=event.changed_at,
                accepted_id=event.id,
            )
            for event in group
        ]
        result = await profiles.store_updates(tx, updates)
        created |= result.created
        timing_changed |= result.timing_changed
    await update_awaited_recipients(tx, created=created)
    await emit_policy_changes(
        tx, [(tenant, {"recipient": recipient}) for tenant, recipient in timing_changed]
    )
