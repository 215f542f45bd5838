"""Record who acted on each failure"""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("audit", sa.Column("actor", sa.Text(collation="C"), nullable=True))
