"""Rename tables and columns to standard terms"""

from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    for old_name, new_name in {
        "sent_keys": "direct_send_keys",
        "recipient_sent_keys": "recipient_direct_send_keys",
        "cap_uses": "cap_usages",
    }.items():
        op.rename_table(old_name, new_name)
        op.execute(f"ALTER INDEX {old_name}_pkey RENAME TO {new_name}_pkey")
    for table in "recipients", "preferences", "devices", "recipient_direct_send_keys":
        op.alter_column(table, "born", new_column_name="created_id")
    op.alter_column("recipients", "stamps", new_column_name="field_timestamps")
    op.alter_column("cap_usages", "counts_until", new_column_name="expires_at")
    op.execute("ALTER INDEX ix_cap_uses_counts_until RENAME TO ix_cap_usages_expires_at")
