"""Count how far a fan-out is ahead"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    for name in ("started", "through"):
        op.add_column("fan_outs", sa.Column(name, sa.BigInteger(), nullable=False, server_default="0"))
