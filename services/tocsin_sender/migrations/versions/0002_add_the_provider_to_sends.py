"""Add the provider to sends"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("sends", sa.Column("provider", sa.Text(collation="C"), nullable=True))
