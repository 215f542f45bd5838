"""Run the real services in the test process, on a new database, and call them over HTTP."""

import asyncio
import inspect
import secrets
import socket
import time
from collections import defaultdict
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import asyncpg
import httpx

from tocsin.models.base import parse_duration, parse_timestamp
from tocsin_cli.server import runner
from tocsin_events import ids
from tocsin_events.envelope import Envelope
from tocsin_runtime.host import Host
from tocsin_runtime.settings import Settings


async def wait_until(condition, timeout=20, interval=0.02):
    """Poll `condition`, which may be async, and return its first truthy value."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, f"condition not met within {timeout} s"
        await asyncio.sleep(interval)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


async def create_database(superuser_url, template="template1"):
    """Create a database from `template`, by default an empty one, and return its URL."""
    name = f"test_{secrets.token_hex(4)}"
    connection = await asyncpg.connect(superuser_url)
    await connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
    await connection.close()
    return urlsplit(superuser_url)._replace(path=f"/{name}").geturl()


_migrated_templates = {}


async def create_migrated_database(superuser_url):
    """Copy a template database that has every service's tables, which is faster than migrating."""
    if superuser_url not in _migrated_templates:
        url = await create_database(superuser_url)
        await runner.migrate_services(Settings(database_url=url))
        _migrated_templates[superuser_url] = urlsplit(url).path.removeprefix("/")
    return await create_database(superuser_url, _migrated_templates[superuser_url])


@asynccontextmanager
async def run_stack(postgres, *, names=runner.SERVICES, channels=None, custom_services=None, **settings):
    """Start the services in `names`. Pass `database_url` for a second replica or a restart.

    `custom_services` replaces their implementations, on the same schemas.
    """
    port = find_free_port()
    defaults = {
        "env": "development",
        "secret_key": "0123456789abcdef" * 2,
        "public_url": f"http://127.0.0.1:{port}",
    }
    if "database_url" not in settings:
        defaults["database_url"] = await create_migrated_database(postgres)
    settings = Settings(**defaults | settings, port=port)
    await runner.migrate_services(settings, names)
    host = Host(
        settings, custom_services or runner.load_services(names), runner.build_openapi_document, channels
    )
    async with host.run(), httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=30) as http:
        host.ready = True
        yield Stack(host, http)


class Stack:
    def __init__(self, host, http):
        self.host = host
        self.http = http
        self.settings = host.settings
        self.runtimes = host.runtimes
        self.keys = next(iter(host.runtimes.values())).keys
        self.admin = TenantApi(self, "", self.keys.issue_admin_key())
        self.published = defaultdict(list)
        publish = host.bus.publish

        async def record_publish(records):
            for record in records:
                self.published[record.key.decode().partition("/")[0]].append(record)
            await publish(records)

        host.bus.publish = record_publish

    async def create_tenant(self):
        tenant = f"t{secrets.token_hex(4)}"
        return TenantApi(self, tenant, self.keys.issue_api_key(tenant, tenant, ["trigger", "read", "manage"]))

    async def emit(self, *events):
        """Publish `events` through a service's outbox."""
        async with next(iter(self.runtimes.values())).transaction() as tx:
            for event in events:
                tx.emit(event)

    def set_clock(self, timestamp):
        self.host.clock.set(parse_timestamp(timestamp))

    def advance_clock(self, duration):
        self.host.clock.set(self.host.clock.now() + parse_duration(duration))

    def reset_clock(self):
        if abs(self.host.clock.offset) > timedelta(seconds=1):
            self.host.clock.set(datetime.now(UTC))


class TenantApi:
    """An API client for one key. A call asserts success or the given `status`, and returns the JSON."""

    def __init__(self, stack, tenant, key):
        self.stack = stack
        self.tenant = tenant
        self.key = key

    def with_key(self, key):
        return TenantApi(self.stack, self.tenant, key)

    async def request(self, method, path, headers=None, **options):
        headers = {"Authorization": f"Bearer {self.key}"} | (headers or {})
        return await self.stack.http.request(method, path, headers=headers, **options)

    async def call(self, method, path, body=None, status=None, **params):
        response = await self.request(method, path, json=body, params=params or None)
        assert response.status_code == status if status else response.is_success, (response, response.text)
        return response.json() if response.content else None

    async def get(self, path, **params):
        return await self.call("GET", path, **params)

    async def put(self, path, body, **params):
        return await self.call("PUT", path, body, **params)

    async def patch(self, path, body, **params):
        return await self.call("PATCH", path, body, **params)

    async def post(self, path, body=None, **params):
        return await self.call("POST", path, body, **params)

    async def delete(self, path, body=None, **params):
        return await self.call("DELETE", path, body, **params)

    async def create_workflow(self, key, *steps, **fields):
        """Save a workflow and a simple template for it. A string in `steps` is a channel step."""
        steps = [{"channel": step} if isinstance(step, str) else step for step in steps]
        text = "{{ data.text | default('Hello') }}"
        parts = {
            "email": {"subject": text, "text": text},
            "webhook": {"json": "{{ data }}"},
            "in_app": {"title": key, "text": text},
            "push": {"title": key, "text": text},
            "web_push": {"title": key, "text": text},
        }
        channels = {s["channel"]: parts.get(s["channel"], {"text": text}) for s in steps if "channel" in s}
        await self.put(f"/v1/templates/{key}", {"channels": channels})
        return await self.put(f"/v1/workflows/{key}", {"steps": steps, **fields})

    async def create_recipient(self, id="ana", **fields):
        profile = {"email": f"{id}@example.test", "phone": "+442079460123"}
        return await self.put(f"/v1/recipients/{id}", profile | fields)

    async def trigger(self, workflow, to="ana", **fields):
        to = to if isinstance(to, list) else [to]
        return (await self.post("/v1/trigger", {"workflow": workflow, "to": to, **fields}))["trigger_id"]

    async def wait_for_messages(self, count, status=None, **filters):
        """Wait for exactly `count` messages with `status` (default: any final one). Return oldest first."""
        listed = []

        def has_expected_status(message):
            if status:
                return message["status"] == status
            return message["status"] not in ("held", "queued", "retrying")

        async def find_messages():
            listed[:] = (await self.get("/v1/messages", limit=1000, **filters))["items"]
            matches = [message for message in listed if has_expected_status(message)]
            return len(matches) >= count and sorted(matches, key=lambda message: message["id"])

        try:
            messages = await wait_until(find_messages)
        except AssertionError:
            raise AssertionError([(m["step"], m["status"], m["reason"]) for m in listed]) from None
        assert len(messages) == count, messages
        return messages

    async def list_sandbox_items(self, **filters):
        return (await self.get("/v1/sandbox", limit=1000, **filters))["items"]

    def list_published_events(self, kind):
        """Return the tenant's published events of the class `kind`."""
        records = self.stack.published[self.tenant]
        return [record.decode() for record in records if record.topic.split(".")[1] == kind.event_type]

    async def wait_for_events(self, kind, count=1, where=lambda event: True):
        await wait_until(lambda: len([*filter(where, self.list_published_events(kind))]) >= count)
        return [*filter(where, self.list_published_events(kind))]

    def build_envelope(self, channel="email", recipient="ana", **fields):
        """Build a new message's envelope, for a test that bypasses ingestion and policy."""
        defaults = {
            "id": ids.build_message_id(ids.build_run_id(ids.generate_id(), recipient), 0),
            "workflow": "note",
            "version": 0,
            "category": "note",
            "step": channel,
            "lane": "normal",
            "accepted_at": self.stack.host.clock.now(),
        }
        return Envelope(tenant=self.tenant, recipient=recipient, channel=channel, **defaults | fields)
