"""Add applied reports"""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_table(
        "applied_reports",
        sa.Column("tenant", sa.Text(collation="C"), nullable=False),
        sa.Column("report_hash", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("tenant", "report_hash"),
    )
