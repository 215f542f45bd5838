"""Providers that are changed or corrupted while deliveries are queued for them."""

import pytest

from tests.support.sinks import DISCONNECT, build_smtp_provider
from tocsin_events import ids
from tocsin_events.control import FailureActionRequest
from tocsin_events.outcomes import Outcome


async def retry_message(tenant, message_id):
    outcome_count = len(tenant.list_outcomes(message_id))
    await tenant.stack.emit(
        FailureActionRequest(
            tenant=tenant.tenant,
            id=message_id,
            service="sender",
            action="retry",
            request_id=ids.generate_id(),
        )
    )
    await tenant.wait_for_events(
        Outcome, outcome_count + 1, lambda outcome: outcome.envelope.id == message_id
    )


@pytest.mark.parametrize("change", ["deleted", "another type", "another workspace"])
async def test_resend_is_pinned_to_original_provider(tenant, smtp_server, backup_server, vendors, change):
    await tenant.put("/v1/providers/main", build_smtp_provider(smtp_server))
    await tenant.put("/v1/providers/backup", build_smtp_provider(backup_server, priority=2))
    smtp_server.queue_responses("DATA", DISCONNECT)
    message_id = await tenant.send("email")
    await tenant.wait_for_status(message_id, "retrying")
    if change == "deleted":
        await tenant.delete("/v1/providers/main")
    elif change == "another type":
        await tenant.save_provider(vendors, "resend", "email")
    else:
        await tenant.put("/v1/providers/main", build_smtp_provider(backup_server, workspace="other"))
    tenant.stack.advance_clock("73s")
    await tenant.wait_for_status(message_id, "failed", attempts=1)
    await retry_message(tenant, message_id)
    await tenant.wait_for_status(message_id, "failed", attempts=1)
    assert not backup_server.received and not vendors.received

    await tenant.put("/v1/providers/main", build_smtp_provider(smtp_server, priority=3))
    await retry_message(tenant, message_id)
    assert (await tenant.wait_for_status(message_id, "sent", attempts=2)).provider == "main"


async def test_rate_limited_delivery_is_rerouted_to_new_workspace_provider(
    tenant, smtp_server, backup_server
):
    await tenant.put("/v1/providers/general", build_smtp_provider(smtp_server, rate_limit="1/h"))
    await tenant.send_many(2, "email")
    await tenant.wait_for_terminal_outcomes(1)
    message_id = await tenant.send("email", workspace="acme")
    await tenant.wait_for_status(await tenant.send("console"), "sent")
    await tenant.put("/v1/providers/workspace", build_smtp_provider(backup_server, workspace="acme"))
    assert (await tenant.wait_for_status(message_id, "sent")).provider == "workspace"
    assert len(smtp_server.received) == 1


@pytest.mark.parametrize(
    ("assignment", "status"),
    [
        ("""definition = definition || '{"rate_limit": "fast"}'""", "failed"),
        ("secrets = 'garbage'", "failed"),
        ("definition = '[]'", None),
    ],
)
async def test_corrupt_provider_row_affects_only_its_messages(
    tenant, smtp_server, backup_server, assignment, status
):
    await tenant.put("/v1/providers/workspace", build_smtp_provider(smtp_server, workspace="acme"))
    await tenant.put("/v1/providers/general", build_smtp_provider(backup_server))
    sql = f"UPDATE providers SET {assignment} WHERE tenant = $1 AND key = 'workspace'"
    await tenant.stack.runtimes["sender"].db.execute(sql, tenant.tenant)
    await tenant.wait_for_status(await tenant.send("email"), "sent")
    if status:
        await tenant.wait_for_status(await tenant.send("email", workspace="acme"), status, attempts=1)
    general, workspace_provider = (await tenant.get("/v1/providers"))["items"]
    assert general["error"] is None and "cannot be set up" in workspace_provider["error"]
    await tenant.put("/v1/providers/workspace", build_smtp_provider(smtp_server, workspace="acme"))
    assert (
        await tenant.wait_for_status(await tenant.send("email", workspace="acme"), "sent")
    ).provider == "workspace"
