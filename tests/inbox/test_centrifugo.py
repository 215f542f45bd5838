import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.inbox.support import deliver_items, list_titles
from tests.support.stack import run_stack, wait_until


class FakeCentrifugo:
    """Records publish calls, and returns `responses` in order. Calls with the API key `slow` block."""

    def __init__(self):
        self.responses, self.calls, self.release = [], [], asyncio.Event()

    async def handle_publish(self, request):
        self.calls.append(await request.json() | {"key": request.headers["X-API-Key"]})
        if request.headers["X-API-Key"] == "slow":
            await self.release.wait()
        status, body = self.responses.pop(0) if self.responses else (200, {"result": {}})
        return web.json_response(body, status=status)


@pytest.fixture
async def centrifugo(api):
    fake, app = FakeCentrifugo(), web.Application()
    app.router.add_post("/api/publish", fake.handle_publish)
    async with TestServer(app) as server:
        fake.url = str(server.make_url("/"))
        await api.put("/v1/centrifugo", {"url": fake.url, "api_key": "s3cret"})
        yield fake
        fake.release.set()
        await api.request("DELETE", "/v1/centrifugo")


async def test_item_is_published_on_recipient_channel_and_api_key_is_not_returned(api, centrifugo):
    [id] = await deliver_items(api, "Hello", recipient="ana,bén")
    [call] = await wait_until(lambda: centrifugo.calls)
    assert (call["channel"], call["idempotency_key"], call["key"]) == ("inbox#ana%2Cb%C3%A9n", id, "s3cret")
    assert call["data"] == (await api.get("/v1/inbox/ana,bén"))["items"][0]
    assert "s3cret" not in str(await api.get("/v1/centrifugo"))


async def test_transient_error_in_200_response_is_retried_with_same_idempotency_key(api, centrifugo):
    centrifugo.responses = [(200, {"error": {"code": 100, "message": "internal server error"}})]
    [id] = await deliver_items(api, "Hello")
    await wait_until(lambda: len(centrifugo.calls) == 2)
    assert [call["idempotency_key"] for call in centrifugo.calls] == [id, id]


async def test_permanent_error_is_stored_and_not_retried(api, centrifugo):
    centrifugo.responses = [(200, {"error": {"code": 102, "message": "unknown channel"}})]
    await deliver_items(api, "Hello")

    async def is_queue_empty():
        query = "SELECT FROM publications WHERE tenant = $1"
        return not await api.stack.runtimes["inbox"].db.fetch(query, api.tenant)

    await wait_until(is_queue_empty)
    assert "102" in (await api.get("/v1/centrifugo"))["error"]
    assert (len(centrifugo.calls), await list_titles(api)) == (1, ["Hello"])


async def test_unresponsive_centrifugo_does_not_delay_items_or_other_tenants(api, centrifugo):
    slow = await api.stack.create_tenant()
    await slow.put("/v1/centrifugo", {"url": centrifugo.url, "api_key": "slow"})
    await deliver_items(slow, "first")
    await wait_until(lambda: centrifugo.calls)
    await deliver_items(slow, "second")
    await deliver_items(api, "other")
    await wait_until(lambda: len(centrifugo.calls) > 1)
    assert [call["data"]["title"] for call in centrifugo.calls] == ["first", "other"]
    await slow.delete("/v1/centrifugo")


@pytest.mark.parametrize(
    "invalid_fields",
    [{"channel": "everyone"}, {"channel": "{recipient}{0}"}, {"url": "live"}, {"api_key": "a\nb"}],
)
async def test_invalid_centrifugo_settings_are_rejected(api, invalid_fields):
    body = {"url": "https://live.example.test", "api_key": "k"} | invalid_fields
    assert list((await api.put("/v1/centrifugo", body, status=400))["errors"]) == list(invalid_fields)


async def test_disabled_in_app_preference_skips_item_and_publication(postgres, centrifugo):
    async with run_stack(postgres) as full_stack:
        api = await full_stack.create_tenant()
        await api.put("/v1/centrifugo", {"url": centrifugo.url, "api_key": "s3cret"})
        await api.create_workflow("news", "in_app")
        for recipient in ("ana", "ben"):
            await api.create_recipient(recipient)
        await api.put("/v1/recipients/ana/preferences", {"channels": {"in_app": False}})
        await api.trigger("news", ["ana", "ben"])

        statuses = {message["recipient"]: message["status"] for message in await api.wait_for_messages(2)}
        assert statuses == {"ana": "skipped", "ben": "sent"}
        assert [call["channel"] for call in await wait_until(lambda: centrifugo.calls)] == ["inbox#ben"]
        assert await list_titles(api) == []
