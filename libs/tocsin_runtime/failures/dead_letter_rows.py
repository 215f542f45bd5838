"""Moves a row of a service's table to `dead_letters`, and restores or discards it on request."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import asyncpg
from pydantic_core import from_json

from tocsin_events import ids
from tocsin_events.control import RecordDeadLettered
from tocsin_events.envelope import Envelope
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.errors import (
    MissingDefinitionError,
    format_unexpected_error,
    is_transient_error,
    sanitize_text,
)
from tocsin_runtime.telemetry.metrics import DEAD_LETTERS

TOPIC_PREFIX = "table:"
"""A row's `dead_letters.topic` is this prefix plus the table name. Kafka topics cannot contain a colon."""

_SUSPENDED = "row is suspended"
_SELECT = "SELECT * FROM jsonb_populate_record(NULL::{}, convert_from($1, 'utf8')::jsonb)"
_PATCH = (
    "UPDATE dead_letters SET record = convert_to((convert_from(record, 'utf8')::jsonb || $2)::text, 'utf8')"
)
_INSERT = """
INSERT INTO dead_letters (id, tenant, recipient, topic, record, error, at) VALUES ($1, $2, $3, $4, $5, $6, $7)
ON CONFLICT (id) DO UPDATE SET (topic, record, envelope, error, at) = ($4, $5, NULL, $6, $7)
"""


@dataclass(frozen=True)
class IsolatedTable:
    """A table with a `tenant` column whose rows can be dead-lettered. List it in `Service.isolated_tables`.

    Each hook gets all columns of the row and runs in a savepoint, so it may raise on an undecodable payload.
    """

    name: str
    key: str = "id"
    """An SQL expression of type text that identifies a row."""
    source_id_column: str | None = "id"
    """The column with a trigger, run or message id. Its timestamp decides whether an erasure applies."""
    suspend: str | None = None
    """A SET clause, such as `due_at = NULL`, that keeps the row in its table but stops it being selected.
    `on_retry` must undo it. If that UPDATE fails too, the row is deleted and a retry inserts it again."""
    on_dead_letter: Callable[[Transaction, asyncpg.Record, str], Awaitable[str | None]] | None = None
    """Called with the row and the error text after the row is deleted or suspended.

    If the row represents one message, the hook returns `report_dead_letter(...)`, and the failure queue lists
    that message. If the hook returns None, the failure queue lists the row.
    """
    on_retry: Callable[[Transaction, asyncpg.Record], Awaitable[None]] | None = None
    """Called on a retry, after a deleted row is restored. If it raises, the row stays in the failure queue.
    """
    on_discard: Callable[[Transaction, asyncpg.Record], Awaitable[None]] | None = None
    on_erase: Callable[[asyncpg.Record, str], dict[str, Any]] | None = None
    """For a row that names several recipients: returns new column values without the erased recipient.

    If this hook is None or raises, erasing any of those recipients deletes the entire dead-lettered row.
    """

    @property
    def topic(self) -> str:
        return TOPIC_PREFIX + self.name


def report_dead_letter(tx: Transaction, envelope: Envelope, sequence: int, error: str) -> str:
    """Report the message as `failed` at `sequence`, retryable through this service, and return its id."""
    tx.report_outcome(envelope, sequence, "failed", reason=error, owner_service=tx.runtime.service.name)
    return envelope.id


async def dead_letter_row(
    tx: Transaction, table: IsolatedTable, key: str, error: str, where: str = "TRUE", *args: Any
) -> bool:
    """Move the row with `key` to `dead_letters` if it still matches `where`, and return whether it did."""
    row = await tx.fetchrow(
        f"""SELECT *, convert_to(to_jsonb({table.name}.*)::text, 'utf8') AS serialized_row FROM {table.name}
            WHERE ({where}) AND ({table.key}) = ${len(args) + 1} FOR UPDATE""",
        *args,
        key,
    )
    if row is None:
        return False
    serialized = row["serialized_row"]
    if await _suspend_row(tx, table, key):
        serialized = serialized[:-1] + f', "{_SUSPENDED}": true}}'.encode()
    else:
        await tx.execute(f"DELETE FROM {table.name} WHERE ({table.key}) = $1", key)
    error, message_id = sanitize_text(error), None
    if table.on_dead_letter:
        try:
            async with tx.savepoint():
                message_id = await table.on_dead_letter(tx, row, error)
        except Exception as hook_error:
            log_hook_error(tx, table.topic, hook_error)
    source_id = row[table.source_id_column] if table.source_id_column else ids.generate_id()
    id = message_id or ids.derive_id(source_id, f"{tx.runtime.service.name}/{table.name}/{key}")
    await _store_dead_letter(tx, table, id, row, serialized, error, is_listed=bool(message_id))
    tx.after_commit(lambda: tx.runtime.metrics.increment(DEAD_LETTERS, table.topic))
    return True


async def _suspend_row(tx: Transaction, table: IsolatedTable, key: str) -> bool:
    if not table.suspend:
        return False
    try:
        async with tx.savepoint():
            await tx.execute(f"UPDATE {table.name} SET {table.suspend} WHERE ({table.key}) = $1", key)
    except Exception as error:
        log_hook_error(tx, table.topic, error)
        return False
    return True


async def _store_dead_letter(
    tx: Transaction,
    table: IsolatedTable,
    id: str,
    row: Any,
    serialized: bytes,
    error: str,
    *,
    is_listed: bool,
) -> None:
    tenant, recipient = row["tenant"], row.get("recipient")
    await tx.execute(_INSERT, id, tenant, recipient, table.topic, serialized, error, tx.now)
    if not is_listed:
        fields = {"id": id, "tenant": tenant, "recipient": recipient, "topic": table.topic, "error": error}
        tx.emit(RecordDeadLettered(**fields, service=tx.runtime.service.name, at=tx.now))


def log_hook_error(tx: Transaction, origin: str, error: Exception) -> None:
    if is_transient_error(error) and not isinstance(error, MissingDefinitionError):
        raise error
    tx.runtime.log.warning("dead_letter.hook_failed", origin=origin, error=format_unexpected_error(error))


def _get_table(tx: Transaction, dead_letter: asyncpg.Record) -> IsolatedTable:
    return {table.topic: table for table in tx.runtime.service.isolated_tables}[dead_letter["topic"]]


async def remove_recipient(tx: Transaction, dead_letter: asyncpg.Record, recipient: str) -> bool:
    """Rewrite a dead-lettered row without `recipient`, and return whether its table supports that."""
    if (
        not dead_letter["topic"].startswith(TOPIC_PREFIX)
        or not (table := _get_table(tx, dead_letter)).on_erase
    ):
        return False
    try:
        async with tx.savepoint():
            [row] = await tx.fetch(_SELECT.format(table.name), dead_letter["record"])
            values = {
                column: f"\\x{value.hex()}" if isinstance(value, bytes) else value
                for column, value in table.on_erase(row, recipient).items()
            }
            await tx.execute(f"{_PATCH} WHERE id = $1", dead_letter["id"], values)
    except Exception as error:
        log_hook_error(tx, table.topic, error)
        return False
    return True


async def apply_row_action(tx: Transaction, dead_letter: asyncpg.Record, action: str) -> None:
    """Apply an operator's `action` to a row that the caller has deleted from `dead_letters`."""
    table = _get_table(tx, dead_letter)
    select = _SELECT.format(table.name)
    try:
        async with tx.savepoint():
            [row] = await tx.fetch(select, dead_letter["record"])
            if action == "retry" and _SUSPENDED not in from_json(dead_letter["record"]):
                # If the table has a row with the same key, keep that row, because it is newer.
                await tx.execute(
                    f"INSERT INTO {table.name} {select} ON CONFLICT DO NOTHING", dead_letter["record"]
                )
            if hook := table.on_retry if action == "retry" else table.on_discard:
                await hook(tx, row)
    except Exception as error:
        log_hook_error(tx, table.topic, error)
        if action == "retry":
            await _store_dead_letter(
                tx,
                table,
                dead_letter["id"],
                dead_letter,
                dead_letter["record"],
                format_unexpected_error(error),
                is_listed=False,
            )
    else:
        for task in tx.runtime.background_tasks:
            tx.after_commit(task.wake)
