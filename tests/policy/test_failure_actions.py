"""Discarding a record that the policy service dead-lettered."""

from tests.support.stack import wait_until
from tocsin_runtime.bus import BusRecord


async def test_undecodable_record_can_be_discarded(api):
    db = api.stack.runtimes["policy"].db

    async def list_failed_records():
        return (await api.get("/v1/failures", kind="record"))["items"]

    async def is_deleted():
        return not await db.fetchval("SELECT count(*) FROM dead_letters WHERE tenant = $1", api.tenant)

    await api.stack.host.bus.publish([BusRecord("tocsin.decisions.normal", api.tenant.encode(), b"{oops")])
    [failure] = await wait_until(list_failed_records)
    await api.post(f"/v1/failures/{failure['id']}/discard")
    await wait_until(is_deleted)
