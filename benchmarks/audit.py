"""Time the audit log's filters over many entries: python -m benchmarks.audit"""

import argparse
import statistics
import time
from datetime import UTC, datetime, timedelta

import asyncpg
import uvloop

from benchmarks.harness.fixtures import start_tocsin

# An import's entries, and one template change for every 50,000 of them. They span the last `$1` seconds.
_INSERT_ENTRIES = """
INSERT INTO tocsin_ledger.audit_entries
    (tenant, id, actor, action, resource, collection, root, changes, omitted_count)
SELECT 'default', rpad(lpad(to_hex(((extract(epoch FROM now()) - number) * 1e6)::bigint), 14, '0'), 26, '0'),
    actor, 'update', root || suffix, split_part(root, '/', 1), root, '[{"path": "a", "after": true}]', 0
FROM generate_series($1::int, 1, -1) AS number, LATERAL (
    SELECT 'key:import', 'recipients/' || number, '/preferences' WHERE number % 50000 <> 0
    UNION ALL SELECT 'member:lee@example.test', 'templates/welcome', '' WHERE number % 50000 = 0
) AS entry (actor, root, suffix)
"""


async def measure_filters(entry_count: int) -> None:
    until = (datetime.now(UTC) - timedelta(seconds=entry_count // 2)).strftime("%Y-%m-%dT%H:%M:%SZ")
    queries = [
        "limit=100",
        "resource=recipients",
        "resource=templates",
        "resource=recipients/7/preferences",
        "actor=member:lee@example.test",
        "resource=templates&actor=key:import",
        f"until={until}",
    ]
    async with start_tocsin(cluster=False) as (system, _):
        database = await asyncpg.connect(system.database_url)
        await database.execute(_INSERT_ENTRIES, entry_count)
        await database.execute("ANALYZE tocsin_ledger.audit_entries")
        await database.close()
        for query in queries:
            durations = []
            for _ in range(21):
                started_at = time.perf_counter()
                page = await system.call_api("GET", f"/v1/audit?{query}")
                durations.append((time.perf_counter() - started_at) * 1000)
            median, item_count = statistics.median(durations), len(page["items"])
            print(f"{query:<40} median {median:5.1f} ms, max {max(durations):6.1f} ms, {item_count} entries")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--entries", type=int, default=1_000_000)
    uvloop.run(measure_filters(parser.parse_args().entries))
