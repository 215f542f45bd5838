"""Add address hashes and resends"""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("entries", sa.Column("address_hash", sa.BigInteger(), nullable=True))
    op.create_index(
        "entries_by_address",
        "entries",
        ["tenant", "address_hash", "id"],
        postgresql_where=sa.text("address_hash IS NOT NULL"),
    )
    op.create_table(
        "resends",
        sa.Column("tenant", sa.Text(collation="C"), nullable=False),
        sa.Column("id", sa.Text(collation="C"), nullable=False),
        sa.Column("original_id", sa.Text(collation="C"), nullable=False),
        sa.Column("recipient", sa.Text(collation="C"), nullable=False),
        sa.Column("workspace", sa.Text(collation="C"), nullable=True),
        sa.Column("idempotency_key", sa.Text(collation="C"), nullable=True),
        sa.Column("actor", sa.Text(collation="C"), nullable=False),
        sa.Column("at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("tenant", "id"),
    )
    op.create_index("resends_by_recipient", "resends", ["tenant", "recipient", "original_id"])
