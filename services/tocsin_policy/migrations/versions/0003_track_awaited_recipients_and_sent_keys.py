"""Track awaited recipients and sent keys per recipient"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "awaited_recipients",
        sa.Column("tenant", sa.Text(collation="C"), nullable=False),
        sa.Column("recipient", sa.Text(collation="C"), nullable=False),
        sa.Column("id", sa.Text(collation="C"), nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("tenant", "recipient"),
    )
    op.create_index(
        op.f("ix_awaited_recipients_expires_at"), "awaited_recipients", ["expires_at"], unique=False
    )
    op.create_table(
        "recipient_sent_keys",
        sa.Column("tenant", sa.Text(collation="C"), nullable=False),
        sa.Column("recipient", sa.Text(collation="C"), nullable=False),
        sa.Column("name", sa.Text(collation="C"), nullable=False),
        sa.Column("category", sa.Text(collation="C"), nullable=False),
        sa.Column("workspace", sa.Text(collation="C"), nullable=False),
        sa.Column("born", sa.Text(collation="C"), nullable=False),
        sa.PrimaryKeyConstraint("tenant", "recipient", "name", "category", "workspace"),
    )
    op.create_index("pauses_by_state", "pauses", ["tenant", "state", "version"], unique=False)
    op.drop_index(op.f("ix_stops_at"), table_name="stops")
