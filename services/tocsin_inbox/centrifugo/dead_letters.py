"""Row isolation for `publications`: the retry hook for its dead-lettered rows."""

import asyncpg

from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.failures.row_isolation import IsolatedTable

RETRY_WINDOW = "interval '5 minutes'"
"""How long a publication is retried. Centrifugo stores an idempotency key for the same time."""

_RESET_DEADLINES = (
    f"UPDATE publications SET due_at = now(), expires_at = now() + {RETRY_WINDOW} WHERE id = $1"
)
_DELETE_WITHOUT_MIRROR = """
DELETE FROM publications WHERE id = $1 AND NOT EXISTS (SELECT FROM mirrors WHERE tenant = publications.tenant)
"""


async def _reschedule_publication(tx: Transaction, row: asyncpg.Record) -> None:
    """Make the restored `row` due now, or delete it if its tenant no longer has Centrifugo settings."""
    await tx.execute(_RESET_DEADLINES, row["id"])
    await tx.execute(_DELETE_WITHOUT_MIRROR, row["id"])


# A discard needs no hook: the item is in the inbox, and its message is already `sent`.
PUBLICATIONS = IsolatedTable("publications", on_retry=_reschedule_publication)
