"""Rename tables and columns to standard terms"""

from alembic import op

revision = "0003"
down_revision = "0002"

_COLUMNS = [
    ("batches", "open_to", "group_key"),
    ("batches", "latest", "max_due_at"),
    ("fetch_secrets", "former", "previous"),
    ("fetches", "line", "queue_key"),
    ("holds", "path", "row_key"),
    ("holds", "closing", "closing_digest_id"),
    ("invalidations", "sweeping", "scan_table"),
    ("invalidations", "after", "last_scanned_id"),
    ("invalidations", "at", "updated_at"),
    ("invalidations", "next_release", "next_release_at"),
    ("run_buffers", "path", "row_key"),
    ("runs", "path", "row_key"),
    ("throttles", "passed", "admission_times"),
    ("throttles", "until", "expires_at"),
]
_INDEXES = [
    ("batches_open_to_key", "batches_group_key_key"),
    ("changes_pkey", "invalidations_pkey"),
    ("changes_by_recipient", "invalidations_by_recipient"),
    ("changes_by_scope", "invalidations_by_scope"),
    ("changes_swept", "invalidations_applied"),
    ("changes_unswept", "invalidations_pending"),
    ("ix_throttles_until", "ix_throttles_expires_at"),
]


def upgrade() -> None:
    op.alter_column("holds", "pass_no", new_column_name="sequence")
    op.alter_column("holds", "decided_at", new_column_name="policy_revision")
    op.rename_table("changes", "invalidations")
    for table, old_name, new_name in _COLUMNS:
        op.alter_column(table, old_name, new_column_name=new_name)
    for old_name, new_name in _INDEXES:
        op.execute(f"ALTER INDEX {old_name} RENAME TO {new_name}")
