"""Identification and removal of push devices."""

from tocsin_events import ids
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.runtime import Runtime


def compute_device_id(runtime: Runtime, tenant: str, address: str) -> str:
    return runtime.vault.hash("device", tenant, address).hex()


async def delete_invalid_device(tx: Transaction, tenant: str, address: str, reported_at: int) -> None:
    """Delete the device with `address`, unless it was registered again after the timestamp `reported_at`."""
    sql = "DELETE FROM devices WHERE tenant = $1 AND id = $2 AND created_id < $3"
    await tx.execute(
        sql, tenant, compute_device_id(tx.runtime, tenant, address), ids.build_min_id(reported_at)
    )
