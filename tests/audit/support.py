"""Reading the audit log, which the ledger writes shortly after each change."""

from tests.support.stack import wait_until


async def wait_for_entries(api, count, **filters):
    """Wait for exactly `count` matching entries, and return them oldest first."""

    async def find_entries():
        entries = (await api.get("/v1/audit", limit=1000, **filters))["items"]
        return len(entries) >= count and entries[::-1]

    entries = await wait_until(find_entries)
    assert len(entries) == count, entries
    return entries


def get_changes(entry):
    return {change["path"]: (change["before"], change["after"]) for change in entry["changes"]}
