"""Applies providers' receipts: reports delivery statuses and address events, and cancels resends."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from tocsin_events.control import AddressReport
from tocsin_events.engagement import MessageEngaged
from tocsin_events.envelope import Envelope
from tocsin_events.messages import Delivery
from tocsin_events.outcomes import BOUNCED_SEQUENCE, DELIVERED_SEQUENCE
from tocsin_runtime.background.cleaner import delete_batch
from tocsin_runtime.database.queries import transpose_rows
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.validation.phone_forms import list_phone_forms
from tocsin_sender.accounts.cache import ProviderCache
from tocsin_sender.accounts.routing import ProviderAccount, TenantAccounts
from tocsin_sender.providers import Receipt

_RECEIPT_RETENTION = timedelta(days=7)

# A receipt can arrive before its attempt is recorded. A single statement reads both tables from one snapshot,
# so it cannot miss a message that moves between them. A row in `deliveries` belongs to a provider only while
# it is claimed or pinned.
_SELECT_SENT_MESSAGES = """
SELECT envelope, NULL::bytea AS delivery, provider, created_at FROM pending_receipts
WHERE id = ANY($2) AND tenant = $1
UNION ALL
SELECT NULL, delivery,
    CASE WHEN token <> 0 THEN split_part(destination, '/', 1) ELSE coalesce(retry_state->>'pinned', '') END,
    now()
FROM deliveries WHERE id = ANY($2) AND tenant = $1
"""
# A receipt proves that the provider accepted an `unknown` attempt, so an automatic retry or an operator's
# retry would send a duplicate. A delivery that has switched routes has devices at other providers.
_CANCEL_RESEND = """
WITH failed AS (DELETE FROM dead_letters WHERE id = ANY($1))
DELETE FROM deliveries WHERE id = ANY($1) AND token = 0 AND retry_state->'has_switched_route' IS NULL
"""
_INSERT_APPLIED_REPORTS = """
INSERT INTO applied_reports (tenant, report_hash) SELECT $1, unnest($2::bytea[])
ON CONFLICT DO NOTHING RETURNING report_hash
"""


class SentMessage(NamedTuple):
    envelope: Envelope
    sent_at: int


async def find_confirmed_ids(tx: Transaction, message_ids: list[str]) -> set[str]:
    """Return those of `message_ids` for which a receipt has already arrived."""
    sql = "SELECT id FROM pending_receipts WHERE id = ANY($1) AND is_received"
    return {row["id"] for row in await tx.fetch(sql, message_ids)} if message_ids else set()


async def store_pending_receipts(
    tx: Transaction, messages: list[tuple[Envelope, str]], *, is_received: bool = False
) -> None:
    """Store each envelope with the key of the provider that may have sent it, for a later receipt."""
    if rows := [
        (envelope.id, envelope.tenant, envelope.recipient, envelope.to_stored(), provider)
        for envelope, provider in messages
    ]:
        await tx.execute(
            """INSERT INTO pending_receipts AS p
                   (id, tenant, recipient, envelope, provider, created_at, is_received)
               SELECT *, now(), $6 FROM unnest($1::text[], $2::text[], $3::text[], $4::jsonb[], $5::text[])
               ORDER BY 1
               ON CONFLICT (id) DO UPDATE SET is_received = $6, provider = excluded.provider
               WHERE ($6 AND NOT p.is_received) OR p.provider IS DISTINCT FROM excluded.provider""",
            *transpose_rows(rows),
            is_received,
        )


async def delete_expired_pending_receipts(tx: Transaction) -> int:
    return await delete_batch(tx, "pending_receipts", "created_at < now() - $1::interval", _RECEIPT_RETENTION)


def get_report_workspace(account: ProviderAccount, sender: str | None) -> str | None:
    """Return the workspace to which `account`'s report about an address is limited, if any.

    A STOP or START for the provider's sending number is limited to that number (`sender`) instead, and
    applies to every workspace that sends from it.
    """
    if sender and account.provider.sender_id in list_phone_forms(sender):
        return None
    return account.definition.workspace


def _is_possible_sender(accounts: TenantAccounts, account: ProviderAccount, envelope: Envelope) -> bool:
    """Return whether `account` could have sent `envelope`.

    This check is for `pending_receipts` rows that version 0.1.0 stored, which record neither the provider nor
    the workspace's parent.
    """
    definition = account.definition
    if definition.channel != envelope.channel:
        return False
    if definition.workspace in (None, envelope.workspace):
        return True
    return envelope.workspace is not None and not any(
        (other.definition.channel, other.definition.workspace) == (envelope.channel, envelope.workspace)
        for other in accounts.configured.values()
    )


async def _find_sent_messages(
    tx: Transaction, tenant: str, account: ProviderAccount, receipts: list[Receipt]
) -> tuple[dict[str, SentMessage], set[str]]:
    """Return the messages that `account` sent, by id, and the ids that belong to other providers."""
    accounts, messages, known_ids = tx.runtime.get_component(ProviderCache)[tenant], {}, set()
    message_ids = [receipt.message_id for receipt in receipts]
    for stored, delivery, provider, sent_at in await tx.fetch(_SELECT_SENT_MESSAGES, tenant, message_ids):
        envelope = Envelope.from_stored(stored) if stored else Delivery.from_json(delivery).envelope
        known_ids.add(envelope.id)
        if provider == account.key or (provider is None and _is_possible_sender(accounts, account, envelope)):
            messages[envelope.id] = SentMessage(envelope, int(sent_at.timestamp() * 1e6))
    return messages, known_ids - messages.keys()


def _get_report_time(receipt: Receipt, message: SentMessage | None, received_at: int) -> int:
    if receipt.occurred_at:
        return min(int(receipt.occurred_at * 1e6), received_at)
    # A delivery status describes the address at the time of sending, even if its receipt arrives late.
    return min(message.sent_at, received_at) if message and receipt.status else received_at


def _hash_report(tx: Transaction, tenant: str, account: ProviderAccount, receipt: Receipt) -> bytes:
    return tx.runtime.vault.hash(
        tenant, account.key, receipt.id, receipt.report_type or "", receipt.address or ""
    )


async def _drop_replayed_reports(
    tx: Transaction, tenant: str, account: ProviderAccount, receipts: list[Receipt]
) -> list[Receipt]:
    """Record the address reports in `receipts`, and return `receipts` without those recorded earlier.

    Some vendors' signatures never expire, so a replay can arrive after policy's deduplication key has.
    """
    hashes = {
        index: _hash_report(tx, tenant, account, receipt)
        for index, receipt in enumerate(receipts)
        if receipt.report_type
    }
    if not hashes:
        return receipts
    # Sorting prevents a deadlock between concurrent callbacks.
    new_hashes = {row[0] for row in await tx.fetch(_INSERT_APPLIED_REPORTS, tenant, sorted(hashes.values()))}
    return [
        receipt if hashes.get(index) in new_hashes else replace(receipt, report_type=None)
        for index, receipt in enumerate(receipts)
    ]


def report_receipt(
    tx: Transaction,
    tenant: str,
    account: ProviderAccount,
    receipt: Receipt,
    message: SentMessage | None,
    received_at: int,
) -> None:
    """Emit the events for `receipt`. `message` is None if the receipt concerns only an address."""
    provider, occurred_at = account.key, _get_report_time(receipt, message, received_at)
    if message and receipt.status:
        tx.report_outcome(
            message.envelope,
            BOUNCED_SEQUENCE if receipt.status == "bounced" else DELIVERED_SEQUENCE,
            receipt.status,
            reason=receipt.error,
            provider=provider,
            provider_message_id=receipt.provider_message_id,
        )
    if message and receipt.engagement:
        engaged_at = occurred_at if receipt.occurred_at else received_at
        engagement = MessageEngaged(
            tenant=tenant,
            recipient=message.envelope.recipient,
            message_id=message.envelope.id,
            action=receipt.engagement,
            at=datetime.fromtimestamp(engaged_at / 1e6, UTC) + tx.runtime.clock.offset,
        )
        tx.emit(engagement)
    if receipt.report_type and receipt.address:
        report = AddressReport(
            id=_hash_report(tx, tenant, account, receipt).hex(),
            tenant=tenant,
            recipient=message.envelope.recipient if message else None,
            channel=receipt.channel,
            address=receipt.address,
            report_type=receipt.report_type,
            sender=receipt.sender,
            provider=provider,
            workspace=get_report_workspace(account, receipt.sender),
            at=occurred_at,
        )
        tx.emit(report)


async def apply_receipts(
    tx: Transaction, tenant: str, account: ProviderAccount, receipts: list[Receipt], received_at: int
) -> None:
    confirmed = {}
    messages, foreign_ids = await _find_sent_messages(tx, tenant, account, receipts)
    own_receipts = [receipt for receipt in receipts if receipt.message_id not in foreign_ids]
    for receipt in await _drop_replayed_reports(tx, tenant, account, own_receipts):
        message = messages.get(receipt.message_id or "")
        report_receipt(tx, tenant, account, receipt, message, received_at)
        if message and (receipt.status or receipt.engagement):
            confirmed[message.envelope.id] = message.envelope, account.key
    if confirmed:
        await store_pending_receipts(tx, [*confirmed.values()], is_received=True)
        await tx.execute(_CANCEL_RESEND, [*confirmed])
