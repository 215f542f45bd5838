"""Add topic ids, baselines and errors to sources"""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("source_offsets", sa.Column("topic_id", sa.Text(collation="C"), nullable=True))
    op.add_column("sources", sa.Column("has_baseline", sa.Boolean(), nullable=False, server_default="false"))
    op.add_column("sources", sa.Column("error", sa.Text(collation="C"), nullable=True))
