"""Record who saved each version"""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("versions", sa.Column("created_at", sa.DateTime(timezone=True), nullable=True))
    op.add_column("versions", sa.Column("actor", sa.Text(collation="C"), nullable=True))
    op.add_column("versions", sa.Column("restored_from", sa.Integer(), nullable=True))
    op.alter_column("versions", "body", nullable=True)
