"""Publish each workflow's latest version again, since the renderer did not store workflows in 0.1.0"""

from alembic import op

revision = "0003"
down_revision = "0002"

# An outbox row holds a topic, a key and a JSON value, one per line. Other services ignore the duplicate.
_PUBLISH = r"""
INSERT INTO outbox (id, lane, lease_until, records)
SELECT (((extract(epoch FROM now()) - 1700000000) * 1000)::bigint << 22) + row_number() OVER (),
    'control', now(), convert_to(concat_ws(
        E'\n', 'tocsin.definitions', concat_ws('/', tenant, kind, name, version),
        to_jsonb(latest) || jsonb_build_object('v', 1)), 'utf8')
FROM (
    SELECT DISTINCT ON (tenant, name) tenant, kind, name, version, body FROM copies
    WHERE kind = 'workflow' ORDER BY tenant, name, version DESC) AS latest
"""


def upgrade() -> None:
    op.execute(_PUBLISH)
