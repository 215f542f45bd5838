import json
import re
from collections import Counter
from pathlib import Path

import jsonschema_rs
import pytest
from faststream.specification.asyncapi.v3_0_0.schema import ApplicationSchema

from scripts.generate import FILES, asyncapi
from tests.pages.conftest import browser, page  # noqa: F401
from tocsin_cli.server.runner import build_openapi_document
from tocsin_runtime.bus.kafka.topics import list_internal_topics

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", FILES)
def test_generated_file_is_current(name):
    is_current = (ROOT / name).read_text() == FILES[name]()
    assert is_current, "run `make generate`"


def test_operations_have_unique_ids_and_document_authentication():
    operations = [
        operation for methods in build_openapi_document()["paths"].values() for operation in methods.values()
    ]
    assert max(Counter(operation["operationId"] for operation in operations).values()) == 1
    for operation in operations:
        assert ("security" in operation) != operation["description"].endswith("Needs no key.")
        assert "422" not in operation["responses"]


async def test_swagger_ui_works_without_external_hosts(page, api):  # noqa: F811
    external_urls = []

    async def block_request(route):
        external_urls.append(route.request.url)
        await route.abort()

    await page.route(lambda url: not url.startswith(api.stack.settings.public_url), block_request)
    await page.goto("/docs")
    await page.get_by_role("button", name="Authorize").click()
    await page.locator(".modal-ux input").fill(api.key)
    await page.locator(".modal-ux button[type=submit]").click()
    await page.locator(".modal-ux .btn-done").click()
    await page.locator(
        f'h3[data-tag="{build_openapi_document()["paths"]["/v1/workflows"]["get"]["tags"][0]}"]'
    ).click()
    await page.locator('.opblock-get [data-path="/v1/workflows"]').click()
    await page.get_by_role("button", name="Try it out").click()
    async with page.expect_response(re.compile("/v1/workflows")) as response:
        await page.get_by_role("button", name="Execute").click()
    assert await (await response.value).json() == {"items": [], "next": None}
    assert not external_urls


def list_topics(channel):
    topics = [channel["address"]]
    for name, parameter in channel["parameters"].items():
        topics = [topic.replace(f"{{{name}}}", value) for topic in topics for value in parameter["enum"]]
    return topics


async def test_asyncapi_matches_published_topics_and_events(api):
    document = asyncapi.build_document()
    ApplicationSchema.model_validate(document)
    channels = {topic: channel for channel in document["channels"].values() for topic in list_topics(channel)}
    assert channels.keys() <= list_internal_topics()

    await api.create_recipient()
    await api.create_workflow("hello", "in_app", {"delay": "1ms"}, "email")
    await api.wait_for_messages(2, "sent", trigger_id=await api.trigger("hello"))
    records = api.stack.published[api.tenant]
    assert len({record.topic for record in records}) >= 8
    for record in records:
        [message] = channels[record.topic]["messages"].values()
        jsonschema_rs.validate(
            message["payload"] | {"components": document["components"]}, json.loads(record.value)
        )
