"""Rename tables and columns to standard terms"""

from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.alter_column("sessions", "digest", new_column_name="token_hash")
    op.alter_column("sessions", "showing", new_column_name="active_tenant")
    op.alter_column("settings", "chosen", new_column_name="overrides")
