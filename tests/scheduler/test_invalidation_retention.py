"""An invalidation is retained for as long as a record that it affects can be redelivered."""

from datetime import timedelta

import pytest

from tests.scheduler.support import count_rows
from tests.support.stack import wait_until
from tocsin_scheduler.handlers import delete_expired_invalidations


@pytest.mark.parametrize(("days_past_retention", "expected_count"), [(1, 1), (3, 0)])
async def test_invalidation_is_retained_beyond_topic_retention(api, days_past_retention, expected_count):
    runtime = api.stack.runtimes["scheduler"]
    await api.post("/v1/cancel", {"trigger_id": "0" * 26})
    age = runtime.settings.kafka.retention + timedelta(days=days_past_retention)
    sql = (
        "UPDATE invalidations SET updated_at = now() - $2::interval WHERE tenant = $1 AND scan_table IS NULL"
    )
    await wait_until(lambda: runtime.db.execute(sql, api.tenant, age))
    async with runtime.transaction() as tx:
        await delete_expired_invalidations(tx)
    assert await count_rows(api, "invalidations") == expected_count
