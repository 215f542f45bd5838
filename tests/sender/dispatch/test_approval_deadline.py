"""No call starts on an approval that is more than 10 seconds old."""

import asyncio
import time

import pytest

from tests.providers.support.smtp_server import SmtpServer
from tests.support.sinks import build_smtp_provider
from tests.support.stack import wait_until
from tocsin_sender.dispatch.executor import AttemptExecutor

APPROVAL_AGE = 4.0
"""Young enough that the sender requests no recheck before the claim, even on a slow machine."""
STALL_SECONDS = 10.1 - APPROVAL_AGE


@pytest.fixture(autouse=True)
async def wait_for_valid_approvals(tenant):
    """Setting the test clock invalidates earlier approvals, and a previous test may have just set it."""
    clock = tenant.stack.runtimes["sender"].clock
    await wait_until(lambda: time.time() - clock.set_at > APPROVAL_AGE)


class SlowGreetingServer(SmtpServer):
    async def handle_EHLO(self, server, session, envelope, hostname, responses):
        await asyncio.sleep(STALL_SECONDS)
        session.host_name = hostname
        return responses


async def test_stall_between_claim_and_call_requires_new_approval(tenant, sink, vendors, monkeypatch):
    start, stalled = AttemptExecutor.start, []

    def start_after_stall(executor, attempts):
        stalled.extend(attempts)
        asyncio.get_running_loop().call_later(STALL_SECONDS, start, executor, attempts)

    # Cover both ways to claim a delivery. The webhook is claimed when it is inserted (the fast path). The SMS
    # provider has a rate limit, so the dispatcher claims the SMS.
    await tenant.save_provider(vendors, "twilio", "sms", rate_limit="100/s")
    tenant.set_policy_response("end", status="skipped", reason="opted_out")
    monkeypatch.setattr(AttemptExecutor, "start", start_after_stall)
    await tenant.stack.emit(
        tenant.build_delivery("webhook", sink.url, age=APPROVAL_AGE),
        tenant.build_delivery("sms", age=APPROVAL_AGE),
    )
    assert [outcome.status for outcome in await tenant.wait_for_terminal_outcomes(2)] == [
        "skipped",
        "skipped",
    ]
    assert stalled and not sink.received and not vendors.received


@pytest.mark.parametrize(("action", "status", "mail_count"), [("end", "skipped", 0), ("go", "sent", 1)])
async def test_slow_smtp_connection_requires_new_approval(tenant, action, status, mail_count):
    async with SlowGreetingServer() as server:
        await tenant.put("/v1/providers/main", build_smtp_provider(server))
        tenant.set_policy_response(action, **({"status": "skipped"} if action == "end" else {}))
        await tenant.wait_for_status(
            await tenant.send("email", age=APPROVAL_AGE), status, attempts=mail_count
        )
    assert len(server.received) == mail_count and len(server.connections) <= 1
