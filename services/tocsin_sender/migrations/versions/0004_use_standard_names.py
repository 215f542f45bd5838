"""Rename tables and columns to standard terms"""

from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.alter_column("deliveries", "pass_no", new_column_name="sequence")
    op.alter_column("deliveries", "cleared_at", new_column_name="approved_at")
    op.alter_column("deliveries", "asked_at", new_column_name="requested_at")
    op.alter_column("deliveries", "flow", new_column_name="destination")
    op.alter_column("deliveries", "place", new_column_name="position")
    op.alter_column("deliveries", "history", new_column_name="retry_state")
    op.alter_column("endpoints", "former", new_column_name="previous")
    op.alter_column("providers", "free_at", new_column_name="next_call_at")
    op.alter_column("rechecks", "after", new_column_name="after_id")
    op.alter_column("rechecks", "before", new_column_name="before_id")
    op.alter_column("reroutes", "after", new_column_name="after_id")
    op.alter_column("sandbox", "at", new_column_name="created_at")
    op.execute("ALTER INDEX ix_sandbox_at RENAME TO ix_sandbox_created_at")

    op.rename_table("catalog_versions", "provider_versions")
    op.execute("ALTER INDEX catalog_versions_pkey RENAME TO provider_versions_pkey")

    op.rename_table("sends", "pending_receipts")
    op.alter_column("pending_receipts", "reported", new_column_name="is_received")
    op.alter_column("pending_receipts", "at", new_column_name="created_at")
    op.execute("ALTER INDEX sends_pkey RENAME TO pending_receipts_pkey")
    op.execute("ALTER INDEX sends_by_recipient RENAME TO pending_receipts_by_recipient")
    op.execute("ALTER INDEX ix_sends_at RENAME TO ix_pending_receipts_created_at")
