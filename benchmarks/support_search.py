"""Measure the search for a person, with a million recipients and ten million messages.

python -m benchmarks.support_search [RECIPIENTS]

There are ten messages for each recipient. The exit status is 1 if a median exceeds the target.
"""

import socket
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import urlencode

import asyncpg
import httpx
import uvloop

from tocsin_admin.console.sign_in_link import create_sign_in_link
from tocsin_cli.server import runner
from tocsin_events import ids
from tocsin_ledger.tables import ENTRY_COLUMNS
from tocsin_ledger.write.recorder import hash_address_digest
from tocsin_local.postgres import start_postgres
from tocsin_local.supervisor import run_supervisor
from tocsin_runtime.database.connection import Connection
from tocsin_runtime.host import Host
from tocsin_runtime.settings import Settings
from tocsin_runtime.validation.address_masks import compute_address_digest

TENANT = "default"
TARGET_MS = 100
MESSAGES_PER_RECIPIENT = 10
SPAN_MICROSECONDS = 29 * 86_400_000_000
FIRST_NAMES = [
    "María",
    "José",
    "Ana",
    "Mohammed",
    "Wei",
    "John",
    "Zoë",
    "Søren",
    "Marta",
    "Mark",
    "Olga",
    "Priya",
    "Chloé",
    "Ivan",
    "Ольга",
    "Liam",
]
LAST_NAMES = ["García", "Smith", "Müller", "Wang", "Kowalski", "O'Brien", "Nguyễn", "Rossi", "Silva", "Khan"]
ANA_EMAIL, BUSY_EMAIL = "ana@example.test", "alerts@example.test"
# These settings only shorten the loading. Queries run with the memory settings of `tocsin up`.
LOAD_SETTINGS = {"fsync": "off", "wal_level": "minimal", "max_wal_senders": "0", "autovacuum": "off"}

# Each first name has 6% of the recipients, and each last name in LAST_NAMES has 2%. One workspace has half of
# the recipients, and 1,000 workspaces share the others.
_INSERT_RECIPIENTS = f"""
INSERT INTO recipients (tenant, recipient, profile, field_timestamps, created_id)
SELECT '{TENANT}', 'user-' || n, jsonb_build_object(
           'name', first || ' ' || last,
           'email', CASE n WHEN 7 THEN '{ANA_EMAIL}' WHEN 8 THEN '{BUSY_EMAIL}'
                    ELSE fold_text(first || '.' || last) || n || '@example.test' END,
           'phone', '+4479' || lpad((n * 7919 % 100000000)::text, 8, '0'),
           'workspace', CASE WHEN n % 2 = 0 THEN 'large' ELSE 'space-' || n / 2 % 1000 END,
           'locale', 'en', 'time_zone', 'Europe/London'), '{{"*": 1}}', '0'
FROM generate_series(0, $1::bigint - 1) AS n, LATERAL (SELECT hashint8(n) & 2147483647) AS random (choice),
     LATERAL (SELECT ($2::text[])[1 + choice % {len(FIRST_NAMES)}],
                     coalesce(($3::text[])[1 + choice / 100 % {5 * len(LAST_NAMES)}],
                              translate((choice / 100 % 100000)::text, '0123456789', 'malroseniv'))
              OFFSET 0) AS name (first, last)
"""
_HISTORY = """
{"pass_no":1,"at":"2026-10-28T20:00:00Z","status":"queued","rule":"default","to":"a***@example.test"}
{"pass_no":3,"at":"2026-10-28T20:00:01Z","status":"sent","provider":"main",\
"attempts":[{"at":"2026-10-28T20:00:01Z","outcome":"accepted","provider":"main"}]}"""
# Recipient 8 has 1% of the messages. Only the addresses of recipients 7 and 8 need their actual hashes.
_INSERT_ENTRIES = f"""
INSERT INTO entries ({ENTRY_COLUMNS})
SELECT '{TENANT}', lpad(to_hex(micros), 14, '0') || '000000000000-' || lpad(to_hex(n), 16, '0') || '-00',
       'user-' || number, 'news', 'news', 'email', 'email', NULL, FALSE, FALSE, FALSE, 1, at, at, at, 1, 3,
       NULL, 'main', 'sent', '', $5, NULL, NULL, NULL,
       CASE number WHEN 7 THEN $6::bigint WHEN 8 THEN $7 ELSE hashint8extended(number, 0) END
FROM (SELECT n, $3::bigint + n * $4::bigint AS micros,
             CASE WHEN n % 100 = 0 THEN 8 ELSE n * 7919 % $2::bigint END AS number
      FROM (SELECT generate_series(0, $1::bigint - 1)) AS numbers (n)) AS messages,
     LATERAL (SELECT to_timestamp(micros / 1000000)) AS derived (at)
"""
_SELECT_SECONDARY_INDEXES = """
SELECT indexrelid::regclass::text, pg_get_indexdef(indexrelid) FROM pg_index
WHERE indrelid = $1::text::regclass AND NOT indisprimary
"""

# Each request is a path, its query, and whether it must have results.
REQUESTS: list[tuple[str, dict[str, str], bool]] = [
    ("/v1/recipients", {"email": "Ana@Example.test"}, True),
    ("/v1/recipients", {"phone": "+44 7900 055433"}, True),
    ("/v1/recipients", {"workspace": "space-3"}, True),
    ("/v1/recipients", {"workspace": "large"}, True),
    *(
        ("/v1/recipients", {"q": text}, True)
        for text in (
            *("USER-7", "user-", ANA_EMAIL, "ana.garc", "07900 055433", "5433"),
            *("maria", "muller", "Zoe Nguyen", "ОЛЬГА", "m", "m g", "obri"),
        )
    ),
    ("/v1/recipients", {"q": "nobody"}, False),
    ("/v1/recipients", {"q": "maria wei"}, False),
    ("/v1/recipients", {"q": "m", "workspace": "space-3"}, True),
    ("/v1/recipients", {"q": "m", "workspace": "large"}, True),
    ("/v1/messages", {"address": ANA_EMAIL}, True),
    ("/v1/messages", {"address": BUSY_EMAIL}, True),
    ("/v1/messages", {"address": "nobody@example.test"}, False),
    ("/v1/messages", {"recipient": "user-7"}, True),
    ("/console/recipients", {"q": ANA_EMAIL}, True),
    ("/console/recipients", {"q": "07900 055433"}, True),
    ("/console/recipients", {"q": "maria garcia"}, True),
]


@asynccontextmanager
async def defer_indexes(db: Connection, service: str, table: str) -> AsyncIterator[None]:
    """Build the secondary indexes of `table` after the block fills it, and print their sizes and times."""
    await db.execute(f"SET search_path = tocsin_{service}")
    indexes = await db.fetch(_SELECT_SECONDARY_INDEXES, table)
    async with db.transaction():
        await db.execute(f"TRUNCATE {table}")  # With this in the transaction, the rows need no WAL.
        await db.execute(f"DROP INDEX {', '.join(name for name, _ in indexes)}")
        yield
        for name, definition in indexes:
            started_at = time.monotonic()
            await db.execute(definition)
            size = await db.fetchval("SELECT pg_relation_size($1::text::regclass)", name)
            print(f"{name:<40}{size / 1e6:6.0f} MB, built in {time.monotonic() - started_at:.0f} s")
    await db.execute(f"ANALYZE {table}")


async def fill_tables(url: str, recipient_count: int, address_hashes: list[int]) -> None:
    db = await asyncpg.connect(url, server_settings={"maintenance_work_mem": "1GB"})
    async with defer_indexes(db, "policy", "recipients"):
        await db.execute(_INSERT_RECIPIENTS, recipient_count, FIRST_NAMES, LAST_NAMES)
    await db.execute("VACUUM recipients")
    message_count = recipient_count * MESSAGES_PER_RECIPIENT
    times = ids.get_current_timestamp() - SPAN_MICROSECONDS, SPAN_MICROSECONDS // message_count
    async with defer_indexes(db, "ledger", "entries"):
        await db.execute(
            _INSERT_ENTRIES, message_count, recipient_count, *times, _HISTORY.encode(), *address_hashes
        )
    await db.close()
    print(f"{recipient_count:,} recipients and {message_count:,} messages")


async def measure_request(
    http: httpx.AsyncClient, path: str, query: dict[str, str], has_items: bool
) -> float:
    """Print the latencies of a page of up to 50 results, and return the median in milliseconds."""
    times = []
    for _ in range(11):
        started_at = time.monotonic()
        response = (await http.get(path, params=query | {"limit": "50"})).raise_for_status()
        times.append(1000 * (time.monotonic() - started_at))
    count = len(response.json()["items"]) if path.startswith("/v1") else response.text.count('scope="row"')
    title, median = f"{path}?{urlencode(query, safe='@')}", statistics.median(times)
    if bool(count) != has_items:
        raise SystemExit(f"{title} returned {count} items")
    print(f"{title:<56}{count:4} items{median:6.0f} ms median{max(times):6.0f} ms maximum")
    return median


async def main(url: str, recipient_count: int) -> bool:
    """Return whether every search meets the target."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    settings = Settings(
        env="development", database_url=url, secret_key="0123456789abcdef" * 2, public_url=address, port=port
    )
    await runner.migrate_services(settings, runner.SERVICES)
    host = Host(settings, runner.load_services(runner.SERVICES), runner.build_openapi_document)
    async with host.run():
        digests = [compute_address_digest(TENANT, email) for email in (ANA_EMAIL, BUSY_EMAIL)]
        address_hashes = [hash_address_digest(host.runtimes["ledger"].vault, digest) for digest in digests]
    await fill_tables(url, recipient_count, address_hashes)
    host = Host(settings, runner.load_services(runner.SERVICES), runner.build_openapi_document)
    async with host.run(), httpx.AsyncClient(base_url=address, follow_redirects=True, timeout=60) as http:
        keys = host.runtimes["ledger"].keys
        http.headers["Authorization"] = f"Bearer {keys.issue_admin_key()}"
        (await http.put(f"/v1/tenants/{TENANT}", json={"name": TENANT})).raise_for_status()
        (await http.get(create_sign_in_link(settings, TENANT))).raise_for_status()
        http.headers["Authorization"] = f"Bearer {keys.issue_api_key('key', TENANT, ['read'])}"
        slowest = max([await measure_request(http, *request) for request in REQUESTS])
    print(f"Slowest median: {slowest:.0f} ms. Target: {TARGET_MS} ms")
    return slowest < TARGET_MS


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory(prefix="tocsin-search-") as data_directory,
        run_supervisor(Path(data_directory)) as supervisor,
    ):
        database_url = start_postgres(supervisor, LOAD_SETTINGS)
        supervisor.wait_until_ready()
        is_target_met = uvloop.run(main(database_url, int(sys.argv[1]) if sys.argv[1:] else 1_000_000))
    sys.exit(not is_target_met)
