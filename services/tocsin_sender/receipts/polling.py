"""Polls the providers that have no callbacks for the receipts of accepted messages."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import batched
from typing import NamedTuple

import msgspec

from tocsin_events import ids
from tocsin_events.envelope import Envelope
from tocsin_runtime.background.cleaner import delete_batch
from tocsin_runtime.background.task import BackgroundTask
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.failures.row_isolation import IsolatedTable, run_isolated
from tocsin_sender.accounts.cache import ProviderCache
from tocsin_sender.accounts.routing import ProviderAccount
from tocsin_sender.deliveries.models import ClaimedAttempt
from tocsin_sender.deliveries.receipts import SentMessage, report_receipt
from tocsin_sender.providers import Accepted, DeadAddress, Receipt, Rejected
from tocsin_sender.providers.base import sanitize_receipt

RECEIPT_POLLS = IsolatedTable("receipt_polls")

_BATCH_SIZE = 1000
_IDLE_SECONDS = 5.0
_POLL_TIMEOUT_SECONDS = 10.0
_REPEAT_INTERVAL = timedelta(minutes=15)
_POLL_RETENTION = timedelta(hours=24)

_INSERT_POLL = """
INSERT INTO receipt_polls
    (id, tenant, recipient, provider, envelope, addresses, can_bounce, due_at, created_at)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8, now())
"""
# Advancing `due_at` is the claim, so the rows of a process that dies are polled again.
_CLAIM_DUE_POLLS = f"""
UPDATE receipt_polls SET due_at = $2 WHERE id = ANY(ARRAY(
    SELECT id FROM receipt_polls WHERE due_at <= $1 AND ($3::text[] IS NULL OR id = ANY($3))
    ORDER BY due_at LIMIT {_BATCH_SIZE} FOR UPDATE SKIP LOCKED))
RETURNING id, tenant, provider, addresses
"""
_POSTPONE_PROVIDER = """
UPDATE receipt_polls SET due_at = $4 WHERE id = ANY(ARRAY(
    SELECT id FROM receipt_polls WHERE tenant = $1 AND provider = $2 AND due_at <= $3 FOR UPDATE SKIP LOCKED))
"""


class _ClaimedPoll(NamedTuple):
    id: str
    tenant: str
    provider: str
    addresses: dict[str, str]


async def schedule_receipt_polls(tx: Transaction, attempts: Iterable[ClaimedAttempt]) -> None:
    """Store a row for each of `attempts` that a provider with a `receipt_poll_delay` accepted."""
    rows = []
    for attempt in attempts:
        if (delay := attempt.account.guarded.attributes.receipt_poll_delay) is None:
            continue
        job, envelope = attempt.job, attempt.job.envelope
        addresses = {
            result.provider_message_id: address
            for address, result in zip(job.addresses, attempt.results, strict=False)
            if isinstance(result, Accepted) and result.provider_message_id
        }
        failed_count = sum(isinstance(result, DeadAddress | Rejected) for result in attempt.results)
        has_other_devices = job.retry_state.accepted_by or job.retry_state.other_routes
        can_bounce = not has_other_devices and len(addresses) + failed_count == len(job.to)
        if addresses:
            owner = envelope.tenant, envelope.recipient, attempt.account.key
            due_at = tx.now + timedelta(seconds=delay)
            rows.append((ids.generate_id(), *owner, envelope.to_stored(), addresses, can_bounce, due_at))
    if rows:
        await tx.connection.executemany(_INSERT_POLL, rows)


async def delete_expired_receipt_polls(tx: Transaction) -> int:
    return await delete_batch(tx, "receipt_polls", "created_at < now() - $1::interval", _POLL_RETENTION)


def merge_receipts(
    receipts: list[Receipt], *, can_bounce: bool, is_complete: bool
) -> tuple[list[Receipt], bool]:
    """Return one message's `receipts` with only the statuses to report, and the new value of `can_bounce`.

    A message is `bounced` only if all its addresses bounced, which requires that no receipt is outstanding.
    """
    can_bounce = can_bounce and all(receipt.status == "bounced" for receipt in receipts)
    status = "bounced" if can_bounce and is_complete else "delivered"
    reported = next((receipt for receipt in receipts if receipt.status == status), None)
    return [item if item is reported else replace(item, status=None) for item in receipts], can_bounce


class ReceiptPollTask(BackgroundTask):
    async def run_once(self) -> float:
        now = self.runtime.clock.now()
        claimed: list[_ClaimedPoll] = []

        async def claim_polls(tx: Transaction, keys: list[str] | None) -> int:
            rows = await tx.fetch(_CLAIM_DUE_POLLS, now, now + _REPEAT_INTERVAL, keys)
            polls = msgspec.convert([tuple(row) for row in rows], list[_ClaimedPoll])
            tx.after_commit(lambda: claimed.extend(polls))
            return len(polls)

        row_count = await run_isolated(
            self.runtime, RECEIPT_POLLS, claim_polls, "due_at <= $1", now, order_by="due_at"
        )
        groups: defaultdict[tuple[str, str], list[_ClaimedPoll]] = defaultdict(list)
        for poll in claimed:
            groups[poll.tenant, poll.provider].append(poll)
        await asyncio.gather(*[self._poll_provider(*owner, polls) for owner, polls in groups.items()])
        return 0 if row_count else _IDLE_SECONDS

    async def _poll_provider(self, tenant: str, key: str, polls: list[_ClaimedPoll]) -> None:
        runtime = self.runtime
        addresses = {id: address for poll in polls for id, address in poll.addresses.items()}
        try:
            account = await runtime.get_component(ProviderCache).load_account(runtime.db, tenant, key)
            if account is None or account.guarded.attributes.receipt_poll_delay is None:
                return
            receipts = await _fetch_receipts(account, addresses)
        except Exception as error:
            # Log only the exception's class, because its message may contain a secret.
            runtime.log.warning(
                "receipts.poll_failed", tenant=tenant, provider=key, error=type(error).__name__
            )
            # Otherwise each batch of this provider's backlog would delay other providers by one timeout.
            now = runtime.clock.now()
            await runtime.db.execute(_POSTPONE_PROVIDER, tenant, key, now, now + _REPEAT_INTERVAL)
            return
        # If a batch fails, `run_isolated` bisects only its first page. The other rows are polled again.
        if ready_ids := [poll.id for poll in polls if not receipts.keys().isdisjoint(poll.addresses)]:
            step = partial(_apply_polled_receipts, account, receipts, ready_ids)
            await run_isolated(runtime, RECEIPT_POLLS, step, "id = ANY($1)", ready_ids)


async def _fetch_receipts(account: ProviderAccount, addresses: Mapping[str, str]) -> dict[str, Receipt]:
    """Return the receipts that are ready, by provider message id. `addresses` has the same keys."""
    provider, receipts = account.provider, {}
    async with asyncio.timeout(_POLL_TIMEOUT_SECONDS):
        for batch in batched(addresses, provider.receipt_poll_batch_size, strict=False):
            for receipt in await provider.poll_receipts(batch):
                if address := addresses.get(id := receipt.provider_message_id or ""):
                    sanitize_receipt(receipt, provider, address)
                    receipts[id] = replace(receipt, address=address)
    return receipts


async def _apply_polled_receipts(
    account: ProviderAccount,
    receipts: Mapping[str, Receipt],
    poll_ids: list[str],
    tx: Transaction,
    keys: list[str] | None,
) -> int:
    # The rows are read again, because an erasure may have deleted them during the poll.
    polls = await tx.fetch(
        "SELECT * FROM receipt_polls WHERE id = ANY($1) ORDER BY id FOR UPDATE", keys or poll_ids
    )
    complete_ids, updates = [], []
    for poll in polls:
        outstanding = {id: address for id, address in poll["addresses"].items() if id not in receipts}
        merged, can_bounce = merge_receipts(
            [receipts[id] for id in poll["addresses"] if id in receipts],
            can_bounce=poll["can_bounce"],
            is_complete=not outstanding,
        )
        sent_at = int(poll["created_at"].timestamp() * 1e6)
        message = SentMessage(Envelope.from_stored(poll["envelope"]), sent_at)
        for receipt in merged:
            # A polled receipt describes the address at the time of sending.
            report_receipt(tx, poll["tenant"], account, receipt, message, received_at=sent_at)
        if outstanding:
            updates.append((poll["id"], outstanding, can_bounce))
        else:
            complete_ids.append(poll["id"])
    await tx.execute("DELETE FROM receipt_polls WHERE id = ANY($1)", complete_ids)
    await tx.connection.executemany(
        "UPDATE receipt_polls SET (addresses, can_bounce) = ($2, $3) WHERE id = $1", updates
    )
    return len(polls)
