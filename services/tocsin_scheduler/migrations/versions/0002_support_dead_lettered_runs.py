"""Support dead-lettered runs"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("runs", sa.Column("workflow", sa.Text(collation="C"), nullable=True))
    op.add_column("runs", sa.Column("version", sa.BigInteger(), nullable=True))
    op.add_column("runs", sa.Column("workspace", sa.Text(collation="C"), nullable=True))
    op.add_column("runs", sa.Column("started_steps", sa.BigInteger(), nullable=True))
    op.create_table(
        "run_buffers",
        sa.Column("path", sa.Text(collation="C"), nullable=False),
        sa.Column("tenant", sa.Text(collation="C"), nullable=False),
        sa.Column("recipient", sa.Text(collation="C"), nullable=False),
        sa.Column("id", sa.Text(collation="C"), nullable=False),
        sa.Column("events", sa.ARRAY(sa.Text()), nullable=False),
        sa.PrimaryKeyConstraint("path"),
    )
