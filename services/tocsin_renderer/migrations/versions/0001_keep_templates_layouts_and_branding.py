"""Keep templates, layouts and branding"""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "definitions",
        sa.Column("tenant", sa.Text(collation="C"), nullable=False),
        sa.Column("kind", sa.Text(collation="C"), nullable=False),
        sa.Column("name", sa.Text(collation="C"), nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("body", sa.Text(collation="C"), nullable=True),
        sa.PrimaryKeyConstraint("tenant", "kind", "name"),
    )
    op.create_table(
        "revisions",
        sa.Column("tenant", sa.Text(collation="C"), nullable=False),
        sa.Column("revision", sa.Text(collation="C"), nullable=False),
        sa.PrimaryKeyConstraint("tenant"),
    )
    op.create_table(
        "versions",
        sa.Column("tenant", sa.Text(collation="C"), nullable=False),
        sa.Column("kind", sa.Text(collation="C"), nullable=False),
        sa.Column("name", sa.Text(collation="C"), nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("body", sa.Text(collation="C"), nullable=False),
        sa.PrimaryKeyConstraint("tenant", "kind", "name", "version"),
    )
