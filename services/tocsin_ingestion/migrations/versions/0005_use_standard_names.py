"""Rename tables and columns to standard terms"""

from alembic import op

revision = "0005"
down_revision = "0004"

_COLUMNS = [
    ("cancellables", "digest", "key_hash"),
    ("cancellables", "people", "recipient_hashes"),
    ("cancellables", "any_read_stops", "stops_on_any_read"),
    ("cancellables", "keep_until", "expires_at"),
    ("fan_outs", "remaining", "cursor"),
    ("fan_outs", "started", "started_count"),
    ("fan_outs", "through", "completed_count"),
    ("idempotency_keys", "digest", "key_hash"),
    ("idempotency_keys", "at", "created_at"),
    ("source_offsets", "opened_at", "generation"),
    ("source_offsets", "newest", "max_timestamp"),
    ("sources", "opened_at", "generation"),
]
_INDEXES = [
    ("allowances_pkey", "token_buckets_pkey"),
    ("ix_cancellables_digest", "ix_cancellables_key_hash"),
    ("ix_cancellables_keep_until", "ix_cancellables_expires_at"),
    ("ix_idempotency_keys_at", "ix_idempotency_keys_created_at"),
]


def upgrade() -> None:
    op.rename_table("allowances", "token_buckets")
    for table, old_name, new_name in _COLUMNS:
        op.alter_column(table, old_name, new_column_name=new_name)
    for old_name, new_name in _INDEXES:
        op.execute(f"ALTER INDEX {old_name} RENAME TO {new_name}")
