"""A PostgreSQL failover in which clients reconnect to the previous primary, which is now read-only."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from chaos.experiment import Experiment
from chaos.faults.catalog import Fault
from chaos.infrastructure.deployment import Deployment
from chaos.polling import poll_until

READ_ONLY_SECONDS = 5

_TERMINATE_CLIENTS = """
SELECT pid, pg_terminate_backend(pid) FROM pg_stat_activity
WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()
"""


@asynccontextmanager
async def _make_read_only(deployment: Deployment) -> AsyncIterator[None]:
    """Terminate all client connections, and make new connections read-only for the duration of the block.

    A connection opened in the block stays read-only afterwards, like a connection to a demoted primary.
    """
    async with deployment.connect_database() as database:
        await database.execute("ALTER DATABASE postgres SET default_transaction_read_only = on")
        try:

            async def has_no_writable_clients() -> bool:
                return not await database.fetchval(
                    "SELECT count(*) FROM pg_stat_activity WHERE pid = ANY($1)", pids
                )

            # Wait for backends that are starting: they may have read the previous value of
            # default_transaction_read_only, but pg_stat_activity does not list them yet.
            await asyncio.sleep(0.2)
            pids = [row["pid"] for row in await database.fetch(_TERMINATE_CLIENTS)]
            if not await poll_until(30, has_no_writable_clients):
                raise TimeoutError("PostgreSQL did not terminate its client backends within 30 s")
            yield
        finally:
            await database.execute("ALTER DATABASE postgres RESET default_transaction_read_only")


def build_read_only_failover_fault() -> Fault:
    async def inject(experiment: Experiment) -> bool:
        responses: set[tuple[str, int]] = set()
        async with _make_read_only(experiment.deployment):
            deadline = time.monotonic() + READ_ONLY_SECONDS
            while time.monotonic() < deadline:
                responses.update((await experiment.api.get_probe_statuses("/readyz")).items())
                await asyncio.sleep(0.5)
        # Status 0 means no response, as from a replica that another fault of the round has stopped.
        if unexpected := sorted((name, status) for name, status in responses if status not in (0, 503)):
            experiment.add_violation(
                "probe", f"with a read-only database, expected /readyz 503, got {unexpected}"
            )
        return any(status for _, status in responses)

    return Fault("Read-only failover of PostgreSQL", "postgres", READ_ONLY_SECONDS + 3, inject)
