"""Create the tables of scheduler"""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "batches",
        sa.Column("id", sa.Text(collation="C"), nullable=False),
        sa.Column("tenant", sa.Text(collation="C"), nullable=False),
        sa.Column("recipient", sa.Text(collation="C"), nullable=False),
        sa.Column("lane", sa.Text(collation="C"), nullable=False),
        sa.Column("step", sa.Text(collation="C"), nullable=False),
        sa.Column("open_to", sa.LargeBinary(), nullable=True),
        sa.Column("due_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("latest", sa.DateTime(timezone=True), nullable=False),
        sa.Column("count", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("open_to"),
    )
    op.create_index("batches_by_recipient", "batches", ["tenant", "recipient"], unique=False)
    op.create_index("batches_due", "batches", ["lane", "due_at"], unique=False)
    op.create_table(
        "changes",
        sa.Column("id", sa.Text(collation="C"), nullable=False),
        sa.Column("tenant", sa.Text(collation="C"), nullable=False),
        sa.Column("recipient", sa.Text(collation="C"), nullable=True),
        sa.Column("scope", sa.Text(collation="C"), nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("body", postgresql.JSONB(astext_type=sa.Text()), nullable=False),
        sa.Column("at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("sweeping", sa.Text(collation="C"), nullable=True),
        sa.Column("after", sa.Text(collation="C"), nullable=False),
        sa.Column("next_release", sa.DateTime(timezone=True), nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(
        "changes_by_recipient",
        "changes",
        ["recipient", "tenant"],
        unique=False,
        postgresql_where=sa.text("recipient IS NOT NULL"),
    )
    op.create_index("changes_by_scope", "changes", ["scope", "revision"], unique=False)
    op.create_index(
        "changes_swept", "changes", ["at"], unique=False, postgresql_where=sa.text("sweeping IS NULL")
    )
    op.create_index(
        "changes_unswept", "changes", ["at"], unique=False, postgresql_where=sa.text("sweeping IS NOT NULL")
    )
    op.create_table(
        "fetch_secrets",
        sa.Column("tenant", sa.Text(collation="C"), nullable=False),
        sa.Column("salt", sa.Text(collation="C"), nullable=False),
        sa.Column("former", postgresql.JSONB(astext_type=sa.Text()), nullable=True),
        sa.PrimaryKeyConstraint("tenant"),
    )
    op.create_table(
        "fetches",
        sa.Column("id", sa.Text(collation="C"), nullable=False),
        sa.Column("tenant", sa.Text(collation="C"), nullable=False),
        sa.Column("recipient", sa.Text(collation="C"), nullable=False),
        sa.Column("line", sa.Text(collation="C"), nullable=False),
        sa.Column("method", sa.Text(collation="C"), nullable=False),
        sa.Column("url", sa.Text(collation="C"), nullable=False),
        sa.Column("body", sa.LargeBinary(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("due_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("lease_until", sa.DateTime(timezone=True), nullable=True),
        sa.Column("token", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("fetches_by_recipient", "fetches", ["tenant", "recipient"], unique=False)
    op.create_index(
        "fetches_due", "fetches", ["line", "due_at"], unique=False, postgresql_where=sa.text("token = 0")
    )
    op.create_index(
        "fetches_leased",
        "fetches",
        ["lease_until"],
        unique=False,
        postgresql_where=sa.text("lease_until IS NOT NULL"),
    )
    op.create_table(
        "holds",
        sa.Column("path", sa.Text(collation="C"), nullable=False),
        sa.Column("tenant", sa.Text(collation="C"), nullable=False),
        sa.Column("recipient", sa.Text(collation="C"), nullable=False),
        sa.Column("id", sa.Text(collation="C"), nullable=False),
        sa.Column("lane", sa.Text(collation="C"), nullable=False),
        sa.Column("due_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("triggers", sa.ARRAY(sa.Text()), nullable=True),
        sa.Column("pass_no", sa.Integer(), nullable=False),
        sa.Column("decided_at", sa.BigInteger(), nullable=False),
        sa.Column("reason", sa.Text(collation="C"), nullable=False),
        sa.Column("workspace", sa.Text(collation="C"), nullable=True),
        sa.Column("workflow", sa.Text(collation="C"), nullable=True),
        sa.Column("channel", sa.Text(collation="C"), nullable=False),
        sa.Column("campaign", sa.Text(collation="C"), nullable=True),
        sa.Column("digest", sa.Text(collation="C"), nullable=True),
        sa.Column("closing", sa.Text(collation="C"), nullable=True),
        sa.Column("topic", sa.Text(collation="C"), nullable=False),
        sa.Column("record", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("path"),
    )
    op.create_index("holds_by_recipient", "holds", ["tenant", "recipient", "id"], unique=False)
    op.create_index(
        "holds_by_triggers",
        "holds",
        ["triggers"],
        unique=False,
        postgresql_using="gin",
        postgresql_where=sa.text("triggers IS NOT NULL"),
        postgresql_with={"fastupdate": "off"},
    )
    op.create_index(
        "holds_due",
        "holds",
        ["lane", "due_at"],
        unique=False,
        postgresql_where=sa.text("due_at IS NOT NULL AND digest IS NULL"),
    )
    op.create_index(
        "holds_due_in_digests",
        "holds",
        ["lane", "due_at"],
        unique=False,
        postgresql_where=sa.text("due_at IS NOT NULL AND digest IS NOT NULL"),
    )
    op.create_table(
        "runs",
        sa.Column("path", sa.Text(collation="C"), nullable=False),
        sa.Column("tenant", sa.Text(collation="C"), nullable=False),
        sa.Column("recipient", sa.Text(collation="C"), nullable=False),
        sa.Column("id", sa.Text(collation="C"), nullable=False),
        sa.Column("lane", sa.Text(collation="C"), nullable=False),
        sa.Column("due_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("triggers", sa.ARRAY(sa.Text()), nullable=True),
        sa.Column("batch", sa.Text(collation="C"), nullable=True),
        sa.Column("failed", sa.Boolean(), nullable=False),
        sa.Column("state", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("path"),
    )
    op.create_index(
        "runs_by_batch", "runs", ["batch", "id"], unique=False, postgresql_where=sa.text("batch IS NOT NULL")
    )
    op.create_index("runs_by_recipient", "runs", ["tenant", "recipient"], unique=False)
    op.create_index(
        "runs_by_triggers",
        "runs",
        ["triggers"],
        unique=False,
        postgresql_using="gin",
        postgresql_where=sa.text("triggers IS NOT NULL"),
        postgresql_with={"fastupdate": "off"},
    )
    op.create_index(
        "runs_due", "runs", ["lane", "due_at"], unique=False, postgresql_where=sa.text("due_at IS NOT NULL")
    )
    op.create_table(
        "throttles",
        sa.Column("key", sa.LargeBinary(), nullable=False),
        sa.Column("tenant", sa.Text(collation="C"), nullable=False),
        sa.Column("recipient", sa.Text(collation="C"), nullable=False),
        sa.Column("id", sa.Text(collation="C"), nullable=False),
        sa.Column("passed", postgresql.JSONB(astext_type=sa.Text()), nullable=False),
        sa.Column("until", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_index(op.f("ix_throttles_until"), "throttles", ["until"], unique=False)
    op.create_index("throttles_by_recipient", "throttles", ["tenant", "recipient"], unique=False)
