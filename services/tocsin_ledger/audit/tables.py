"""The audit log's table."""

from sqlalchemy import Index
from sqlalchemy import text as sql

from tocsin.models.base import Json
from tocsin_ledger.tables import LedgerTable
from tocsin_runtime.database.columns import bytea_column, jsonb_column, primary_key_column, text_column


class AuditEntryRow(LedgerTable, table=True):
    """Each index ends with `id`, so that every filter reads its page in order without a sort."""

    __tablename__ = "audit_entries"
    __table_args__ = (
        *(
            # A query without a condition on `column` cannot use a partial index, whatever the statistics.
            Index(
                f"audit_entries_by_{column}",
                "tenant",
                column,
                "id",
                postgresql_where=sql(f"{column} IS NOT NULL"),
            )
            for column in ("collection", "root", "actor", "address_hash")
        ),
    )

    tenant: str = primary_key_column()
    id: str = primary_key_column()
    """Contains the real time of the change."""
    actor: str = text_column()
    action: str = text_column()
    resource: str = text_column()
    collection: str = text_column()
    """The first segment of `resource`, such as `recipients`."""
    root: str | None = text_column()
    """The first two segments of `resource`, such as `recipients/ana`, if it has two."""
    changes: list[Json] = jsonb_column()
    omitted_count: int
    address_hash: bytes | None = bytea_column()
    """Set while `changes` contains a masked address."""
