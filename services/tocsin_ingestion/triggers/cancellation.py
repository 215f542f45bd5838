"""Resolves each `CancelCommand` to trigger ids, so that it stops only the triggers accepted before it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from functools import partial
from hashlib import blake2b
from typing import NamedTuple

from tocsin_events.control import StopRequest
from tocsin_ingestion.triggers.commands import CancelCommand, TriggerCommand
from tocsin_runtime.background.cleaner import delete_batch
from tocsin_runtime.database.queries import transpose_rows
from tocsin_runtime.database.transaction import Transaction

_MAX_HOLD = timedelta(days=400)
_HASH_BYTES = 8

_COLUMNS = "trigger_id, tenant, key_hash, recipient_hashes, stops_on_any_read, expires_at"
_SELECT = f"SELECT {_COLUMNS} FROM cancellables WHERE key_hash = ANY($1) OR trigger_id = ANY($2) ORDER BY 1"
_INSERT = f"""
INSERT INTO cancellables ({_COLUMNS})
SELECT * FROM unnest($1::text[], $2::text[], $3::bytea[], $4::bytea[], $5::bool[], $6::timestamptz[])
"""
_IS_STOPPED = (
    "trigger_id = ANY($1) AND (trigger_id, tenant) IN (SELECT * FROM unnest($1::text[], $2::text[]))"
)
_DELETE_STOPPED = f"""
WITH deleted_triggers AS (DELETE FROM cancellables WHERE {_IS_STOPPED}),
     deleted_fan_outs AS (DELETE FROM fan_outs WHERE {_IS_STOPPED} RETURNING tenant, trigger_id)
UPDATE campaigns SET status = CASE WHEN next_at IS NULL THEN 'cancelled' ELSE 'scheduled' END
WHERE tenant = ANY(ARRAY(SELECT tenant FROM deleted_fan_outs))
  AND trigger_id = ANY(ARRAY(SELECT trigger_id FROM deleted_fan_outs))
"""


def _compute_expiry(command: TriggerCommand) -> datetime:
    run = command.run
    max_duration = sum((step.get_max_wait() for step in command.compiled.steps), _MAX_HOLD)
    return run.expires_at or (run.send_at or run.accepted_at) + max_duration


def _hash_recipients(key_hash: bytes, recipients: Iterable[str]) -> list[bytes]:
    return [
        blake2b(key_hash + recipient.encode(), digest_size=_HASH_BYTES).digest() for recipient in recipients
    ]


class CancellableTrigger(NamedTuple):
    """A row of `cancellables`."""

    trigger_id: str
    tenant: str
    key_hash: bytes
    recipient_hashes: bytes | None
    stops_on_any_read: bool
    expires_at: datetime

    def filter_recipients(self, recipients_by_hash: dict[bytes, str]) -> list[str]:
        """Return the recipients in `recipients_by_hash` that this trigger may include."""
        if self.recipient_hashes is None:
            return list(recipients_by_hash.values())
        hashes = (
            self.recipient_hashes[offset : offset + _HASH_BYTES]
            for offset in range(0, len(self.recipient_hashes), _HASH_BYTES)
        )
        return [
            recipients_by_hash[recipient_hash]
            for recipient_hash in hashes
            if recipient_hash in recipients_by_hash
        ]


class CancellationIndex:
    """The cancellable triggers that a batch of commands refers to, updated after each command."""

    def __init__(self, now: datetime, emit: Callable[[StopRequest], object]) -> None:
        self._now = now
        self._emit = emit
        self._by_id: dict[str, CancellableTrigger] = {}
        self._by_key_hash: defaultdict[bytes, dict[str, CancellableTrigger]] = defaultdict(dict)
        self.added: list[CancellableTrigger] = []
        self.stopped: list[tuple[str, str]] = []

    def add_to_index(self, trigger: CancellableTrigger) -> None:
        self._by_id[trigger.trigger_id] = self._by_key_hash[trigger.key_hash][trigger.trigger_id] = trigger

    def apply_trigger(self, command: TriggerCommand) -> None:
        """Apply `replace`, and register the trigger if a later cancel may need to look it up."""
        run, stops_on_any_read = command.run, command.compiled.workflow.stop_on_read == "anyone"
        if command.replace:
            self.apply_cancel(CancelCommand(run.tenant, "replaced", command.cancellation_hash))
        if command.cancellation_hash or stops_on_any_read:
            key_hash = command.cancellation_hash or b""
            recipient_hashes = (
                None if command.audiences else b"".join(_hash_recipients(key_hash, command.recipients))
            )
            self.added.append(
                CancellableTrigger(
                    run.id,
                    run.tenant,
                    key_hash,
                    recipient_hashes,
                    stops_on_any_read,
                    _compute_expiry(command),
                )
            )
            self.add_to_index(self.added[-1])

    def apply_cancel(self, command: CancelCommand) -> list[str]:
        """Emit a `StopRequest` for each trigger that `command` matches, and return their ids."""
        if command.cancellation_hash:
            key_hash = command.cancellation_hash
            matching = list(self._by_key_hash[key_hash].values())
        else:
            trigger_id = command.trigger_id or ""
            trigger = self._by_id.get(trigger_id)
            # Most triggers have no row in `cancellables`. Cancelling by trigger id does not need the row.
            if not trigger or trigger.tenant != command.tenant:
                trigger = CancellableTrigger(trigger_id, command.tenant, b"", None, False, self._now)
            key_hash, matching = trigger.key_hash, [trigger]
        recipients_by_hash = dict(
            zip(_hash_recipients(key_hash, command.to or ()), command.to or (), strict=True)
        )
        return [
            trigger.trigger_id
            for trigger in matching
            if self._stop_trigger(trigger, command, trigger.filter_recipients(recipients_by_hash))
        ]

    def _stop_trigger(
        self, trigger: CancellableTrigger, command: CancelCommand, recipients: list[str]
    ) -> bool:
        if command.to and not recipients:
            return False
        stops_all = not command.to or (command.reason == "read" and trigger.stops_on_any_read)
        build_stop = partial(
            StopRequest,
            tenant=command.tenant,
            trigger_id=trigger.trigger_id,
            reason=command.reason,
            at=self._now,
        )
        for recipient in [None] if stops_all else recipients:
            self._emit(build_stop(recipient=recipient))
        if stops_all or len(trigger.recipient_hashes or b"") == len(recipients) * _HASH_BYTES:
            self.stopped.append((trigger.trigger_id, command.tenant))
            self._by_key_hash[trigger.key_hash].pop(trigger.trigger_id, None)
        return True


class CancellationResolver(CancellationIndex):
    """An index that is loaded from the table `cancellables`, and saved to it."""

    def __init__(self, tx: Transaction) -> None:
        super().__init__(tx.now, tx.emit)
        self._tx = tx

    async def load(self, commands: Sequence[TriggerCommand | CancelCommand]) -> None:
        cancels = [command for command in commands if isinstance(command, CancelCommand) or command.replace]
        if not cancels:
            return
        key_hashes = [command.cancellation_hash for command in cancels if command.cancellation_hash]
        trigger_ids = [
            command.trigger_id
            for command in cancels
            if isinstance(command, CancelCommand) and command.trigger_id
        ]
        # Without the lock, concurrent `replace` triggers on two replicas would not cancel each other.
        await self._tx.acquire_locks(*(key_hash.hex() for key_hash in key_hashes))
        for row in await self._tx.fetch(_SELECT, key_hashes, trigger_ids):
            self.add_to_index(CancellableTrigger(*row))

    async def save(self) -> None:
        if self.added:
            await self._tx.execute(_INSERT, *transpose_rows(self.added))
        if self.stopped:
            await self._tx.execute(_DELETE_STOPPED, *transpose_rows(self.stopped))


async def delete_expired_cancellables(tx: Transaction) -> int:
    """Delete expired rows of `cancellables`, except those of unfinished fan-outs.

    Pausing or cancelling a campaign finds its fan-outs through these rows.
    """
    where = "expires_at < $1 AND trigger_id NOT IN (SELECT trigger_id FROM fan_outs)"
    return await delete_batch(tx, "cancellables", where, tx.now)
