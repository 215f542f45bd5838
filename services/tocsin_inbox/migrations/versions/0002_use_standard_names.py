"""Rename tables and columns to standard terms"""

from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.rename_table("shelves", "item_counters")
    op.execute("ALTER INDEX shelves_pkey RENAME TO item_counters_pkey")
    op.alter_column("publications", "give_up_at", new_column_name="expires_at")
