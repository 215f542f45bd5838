"""Rename tables and columns to standard terms"""

from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.alter_column("entries", "pass_no", new_column_name="sequence")
    op.alter_column("tombstones", "pass_no", new_column_name="sequence")
    op.alter_column("overdue_checks", "pass_no", new_column_name="sequence")
    op.alter_column("entries", "kind", new_column_name="dimension_hash")
    op.execute("ALTER INDEX entries_by_kind RENAME TO entries_by_dimension_hash")
    op.alter_column("counts", "kind", new_column_name="dimension_hash")
    op.alter_column("counts", "seconds", new_column_name="period_seconds")
    op.alter_column("counts", "n", new_column_name="entry_count")
    op.alter_column("failures", "scan_kind", new_column_name="scan_dimension_hash")
