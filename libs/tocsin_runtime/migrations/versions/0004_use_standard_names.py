"""Rename tables and columns to standard terms"""

from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    for old_name, new_name in {
        "seen": "processed_events",
        "parked": "dead_letters",
        "erased": "erasures",
    }.items():
        op.rename_table(old_name, new_name)
        op.execute(f"ALTER INDEX {old_name}_pkey RENAME TO {new_name}_pkey")
    op.execute("ALTER INDEX ix_seen_at RENAME TO ix_processed_events_at")
    op.execute("ALTER INDEX parked_by_recipient RENAME TO dead_letters_by_recipient")
    op.alter_column("processed_events", "once", new_column_name="deduplication_key")
    op.alter_column("erasures", "person", new_column_name="subject_hash")
    op.alter_column("data_key", "sealed", new_column_name="encrypted_key")
