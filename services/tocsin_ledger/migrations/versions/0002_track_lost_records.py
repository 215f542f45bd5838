"""Track lost records"""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "overdue_checks",
        sa.Column("tenant", sa.Text(collation="C"), nullable=False),
        sa.Column("id", sa.Text(collation="C"), nullable=False),
        sa.Column("recipient", sa.Text(collation="C"), nullable=False),
        sa.Column("pass_no", sa.Integer(), nullable=False),
        sa.Column("reason", sa.Text(collation="C"), nullable=False),
        sa.Column("due_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("tenant", "id"),
    )
    op.create_index(op.f("ix_overdue_checks_due_at"), "overdue_checks", ["due_at"], unique=False)
    op.create_index(
        "overdue_checks_by_recipient",
        "overdue_checks",
        ["tenant", "recipient"],
        unique=False,
        postgresql_where=sa.text("recipient IS NOT NULL"),
    )
    op.add_column("entries", sa.Column("urgent_lane", sa.Boolean(), nullable=True))
    op.add_column("failures", sa.Column("loss", postgresql.JSONB(astext_type=sa.Text()), nullable=True))
    op.add_column("failures", sa.Column("scan_kind", sa.BigInteger(), nullable=True))
    op.add_column("failures", sa.Column("scan_id", sa.Text(collation="C"), nullable=True))
