"""Scope and order suppressions"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "suppression_versions",
        sa.Column("tenant", sa.Text(collation="C"), nullable=False),
        sa.Column("entry_hash", sa.LargeBinary(), nullable=False),
        sa.Column("changed_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("tenant", "entry_hash"),
    )
    op.create_index(
        op.f("ix_suppression_versions_changed_at"), "suppression_versions", ["changed_at"], unique=False
    )
    op.add_column(
        "suppressions", sa.Column("workspace", sa.Text(collation="C"), server_default="", nullable=False)
    )
    op.drop_index(op.f("suppressions_by_address"), table_name="suppressions")
    op.create_index(
        "suppressions_by_address",
        "suppressions",
        ["address_hash", "channel", "reason", "sender", "workspace"],
        unique=True,
    )
