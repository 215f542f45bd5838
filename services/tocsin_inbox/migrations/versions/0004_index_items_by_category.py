"""Index items by category"""

from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_index(
        "items_by_category",
        "items",
        ["tenant", "recipient", "workspace", "category", "position"],
        unique=False,
    )
