"""A provider sends nothing if the policy approval expires during a wait inside the call."""

import asyncio
import time

from tests.providers.support.deliveries import build_delivery
from tests.providers.support.vendor_server import ScriptedResponse
from tocsin_sender.providers import Accepted
from tocsin_sender.providers.base import ApprovalExpired, current_valid_until


async def send_with_expired_approval(provider, message, address):
    async def send():
        current_valid_until.set(time.monotonic())
        return await provider.send(message, address)

    return await asyncio.create_task(send())


async def test_fcm_checks_approval_after_fetching_access_token(create_provider, vendors):
    result = await send_with_expired_approval(
        create_provider("fcm"), build_delivery("push"), vendors.get_address("push")
    )
    assert (type(result), vendors.token_count, vendors.received) == (ApprovalExpired, 1, [])


async def test_download_is_cached_when_approval_expires(create_provider, vendors):
    vendors.files["invoice"] = ScriptedResponse(200, b"PDF")
    attachment = {
        "filename": "a.pdf",
        "content_type": "application/pdf",
        "url": f"{vendors.url}/files/invoice",
    }
    provider, message = create_provider("resend"), build_delivery("email", attachments=[attachment])
    result = await send_with_expired_approval(provider, message, "ana@example.test")
    assert (type(result), vendors.received) == (ApprovalExpired, [])

    del vendors.files["invoice"]
    assert isinstance(await provider.send(message, "ana@example.test"), Accepted)
    assert vendors.received[0].data["attachments"][0]["content"] == "UERG"
