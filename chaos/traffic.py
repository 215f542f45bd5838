"""Generates a steady mix of traffic, and records an expectation for every trigger."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from chaos.infrastructure.mock_providers import THROTTLED_PATH, MockProviders
from chaos.observations import Expectation, ProviderCall
from chaos.tenants import INBOX_RECIPIENTS, RECIPIENTS, WAIT_SECONDS, ChaosTenant, list_channels

Publish = Callable[[ChaosTenant, bytes], Awaitable[None]]

_TICK_SECONDS = 0.5
_MAX_PENDING = {"normal": 1000, "bulk": 6000}
"""By lane, the number of pending webhooks at which load generation pauses.

The limit ensures that probes on the normal lane measure recovery time, not the time to drain a backlog.
"""
_MAX_BATCH_SIZE = 150
_MAX_CONCURRENT_SCENARIOS = 100
_refs = itertools.count(1)


class TrafficGenerator:
    def __init__(
        self,
        tenants: list[ChaosTenant],
        providers: MockProviders,
        rng: random.Random,
        publish: Publish | None,
    ) -> None:
        self.tenants = tenants
        self.offered_count = 0
        self._pending: dict[str, set[tuple[int, str]]] = {lane: set() for lane in _MAX_PENDING}
        self._providers = providers
        self._rng = rng
        self._publish = publish
        self._stopping = False
        self._is_paused = False
        providers.on_accepted = self._handle_accepted_call

    @property
    def pending_count(self) -> int:
        """The number of webhooks that are expected and have not arrived."""
        return sum(map(len, self._pending.values()))

    def _handle_accepted_call(self, provider_call: ProviderCall) -> None:
        for ref in provider_call.refs if provider_call.channel == "webhook" else ():
            for pending in self._pending.values():
                pending.discard((ref, provider_call.recipient))

    def build_trigger(
        self, workflow: str, to: list[str], **fields: Any
    ) -> tuple[Expectation, dict[str, Any]]:
        expectation = Expectation(next(_refs), to, list_channels(workflow))
        ref = f"ref-{expectation.ref}"
        return expectation, {
            "workflow": workflow,
            "to": to,
            "data": {"ref": ref},
            "idempotency_key": ref,
            **fields,
        }

    def add_expectation(self, tenant: ChaosTenant, expectation: Expectation, lane: str = "normal") -> None:
        tenant.expectations.append(expectation)
        self.offered_count += len(expectation.recipients) * len(expectation.channels)
        if "webhook" in expectation.channels and not expectation.stopped:
            self._pending[lane].update((expectation.ref, recipient) for recipient in expectation.recipients)

    def stop_awaiting(self, expectation: Expectation) -> None:
        """Exclude `expectation` from `pending_count`. The checker still verifies it."""
        for pending in self._pending.values():
            pending.difference_update((expectation.ref, recipient) for recipient in expectation.recipients)

    async def send_triggers(self, tenant: ChaosTenant, *triggers: tuple[Expectation, dict[str, Any]]) -> None:
        for expectation, _ in triggers:
            self.add_expectation(tenant, expectation)
        response = await tenant.call(
            "POST", "/v1/trigger/batch", {"triggers": [body for _, body in triggers]}
        )
        for (expectation, _), item in zip(triggers, response["items"], strict=True):
            expectation.trigger_id = item["trigger_id"]

    async def generate_load(self, rate: float) -> None:
        """Send about `rate` messages a second until `stop` is called, then finish the running scenarios."""
        rng, started_at, tasks = self._rng, time.monotonic(), set[asyncio.Task[None]]()
        probabilities = {
            self._send_mixed_triggers: 1,
            self.publish_event: 0.5 if self._publish else 0,
            self._cancel_during_delay: 0.5,
            self._cancel_during_retries: 0.25,
            self._opt_out_during_retries: 0.25,
            self._move_digest_time: 0.5,
            self._race_event_with_timeout: 1,
        }
        async with asyncio.TaskGroup() as group:

            def start_scenario(scenario: Callable[[ChaosTenant], Coroutine[Any, Any, None]]) -> None:
                tasks.add(task := group.create_task(scenario(rng.choice(self.tenants))))
                task.add_done_callback(tasks.discard)

            await asyncio.gather(*map(self._move_digest_time, self.tenants))
            while not self._stopping:
                if self._is_paused:
                    await asyncio.sleep(_TICK_SECONDS)
                    continue
                has_capacity = {
                    lane: len(pending) < _MAX_PENDING[lane] for lane, pending in self._pending.items()
                }
                for scenario, probability in probabilities.items() if has_capacity["normal"] else ():
                    if rng.random() < probability and len(tasks) < _MAX_CONCURRENT_SCENARIOS:
                        start_scenario(scenario)
                deficit = int(rate * (time.monotonic() - started_at)) - self.offered_count
                for _ in range(min(2, deficit // len(RECIPIENTS)) if has_capacity["bulk"] else 0):
                    start_scenario(self._start_campaign)
                if has_capacity["normal"]:
                    # Plain triggers average four recipients and supply a tenth of `rate`, hence the divisor
                    # 40. Campaigns supply the remaining messages.
                    start_scenario(
                        partial(
                            self._send_plain_triggers,
                            trigger_count=min(_MAX_BATCH_SIZE, 1 + int(rate * _TICK_SECONDS / 40)),
                        )
                    )
                await asyncio.sleep(_TICK_SECONDS)

    @contextmanager
    def pause_load(self) -> Iterator[None]:
        """Start no scenarios during the block. The running scenarios and the backlog continue."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def stop(self) -> None:
        self._stopping = True

    async def release_digests(self) -> None:
        """Turn digests off, so that held messages are sent now instead of up to a day later."""
        await asyncio.gather(
            *(
                tenant.call("PATCH", f"/v1/recipients/{id}/preferences", {"digest": "off"})
                for tenant in self.tenants
                for id in INBOX_RECIPIENTS
            )
        )

    def _sample_recipients(self, recipients: list[str], max_count: int) -> list[str]:
        return self._rng.sample(recipients, self._rng.randint(1, max_count))

    async def _send_plain_triggers(self, tenant: ChaosTenant, trigger_count: int) -> None:
        await self.send_triggers(
            tenant,
            *(
                self.build_trigger("plain", self._sample_recipients(RECIPIENTS, 7))
                for _ in range(trigger_count)
            ),
        )

    async def _send_mixed_triggers(self, tenant: ChaosTenant) -> None:
        await self.send_triggers(
            tenant,
            self.build_trigger("delayed", self._sample_recipients(RECIPIENTS, 7)),
            self.build_trigger("everywhere", self._sample_recipients(INBOX_RECIPIENTS, 1)),
            self.build_trigger("digested", self._sample_recipients(INBOX_RECIPIENTS, 3)),
            *(self.build_trigger("batched", self._sample_recipients(INBOX_RECIPIENTS, 2)) for _ in range(3)),
        )

    async def _start_campaign(self, tenant: ChaosTenant) -> None:
        expectation, trigger = self.build_trigger("plain", RECIPIENTS)
        self.add_expectation(tenant, expectation, "bulk")
        path = f"/v1/campaigns/c{expectation.ref}"
        campaign = {"workflow": "plain", "audience": "everyone", "data": trigger["data"], "marketing": False}
        await tenant.call("PUT", path, campaign)
        expectation.trigger_id = (await tenant.call("POST", f"{path}/start"))["trigger_id"]

    async def publish_event(
        self, tenant: ChaosTenant, *, is_expected: bool = True, recipients: list[str] = RECIPIENTS
    ) -> None:
        assert self._publish
        expectation, trigger = self.build_trigger("plain", self._sample_recipients(recipients, 3))
        if is_expected:
            self.add_expectation(tenant, expectation)
        data = trigger["data"] | {"to": expectation.recipients}
        event = {"specversion": "1.0", "source": "chaos", "id": data["ref"], "type": "note", "data": data}
        await self._publish(tenant, json.dumps(event).encode())

    async def _send_stoppable_trigger(self, tenant: ChaosTenant, workflow: str, to: list[str]) -> Expectation:
        expectation, trigger = self.build_trigger(workflow, to)
        expectation.stopped = True
        await self.send_triggers(tenant, (expectation, trigger | {"cancellation_key": f"c{expectation.ref}"}))
        await asyncio.sleep(self._rng.uniform(0, 2.5))
        return expectation

    async def _send_and_cancel(self, tenant: ChaosTenant, workflow: str, to: list[str]) -> str:
        key = f"c{(await self._send_stoppable_trigger(tenant, workflow, to)).ref}"
        await tenant.call(
            "POST", "/v1/cancel", {"workflow": workflow, "cancellation_key": key, "idempotency_key": key}
        )
        return key

    async def _cancel_during_delay(self, tenant: ChaosTenant) -> None:
        """Race a cancellation against a delay. A later trigger with the same key must still be delivered."""
        key = await self._send_and_cancel(tenant, "delayed", to := self._sample_recipients(RECIPIENTS, 3))
        await self.send_triggers(tenant, self.build_trigger("delayed", to, cancellation_key=key))

    async def _race_event_with_timeout(self, tenant: ChaosTenant) -> None:
        """Publish the awaited event twice: before the wait begins, during it, near its timeout, or never."""
        expectation, trigger = self.build_trigger("awaited", self._sample_recipients(RECIPIENTS, 3))
        expectation.channels, expectation.allowed_steps = ("webhook",), ("timed_out",)
        delay, started_at = self._rng.choice([0, 1, WAIT_SECONDS + 0.5, None]), time.monotonic()
        await self.send_triggers(tenant, (expectation, trigger))
        if delay is None:
            return
        await asyncio.sleep(delay)
        data = trigger["data"]
        event = {"specversion": "1.0", "source": "replies", "id": data["ref"], "type": "reply", "data": data}
        await tenant.call("POST", "/v1/events", event)
        # The timeout starts after the trigger is accepted, so it cannot have passed before `WAIT_SECONDS`.
        is_in_time = time.monotonic() - started_at < WAIT_SECONDS
        expectation.allowed_steps = ("received",) if is_in_time else ("received", "timed_out")
        await tenant.call("POST", "/v1/events", event)

    async def _create_unreachable_recipient(self, tenant: ChaosTenant) -> str:
        id = f"closed{next(_refs)}"
        await tenant.set_address(id, "webhook", f"{self._providers.url}/{tenant.name}/{THROTTLED_PATH}")
        return id

    async def _cancel_during_retries(self, tenant: ChaosTenant) -> None:
        await self._send_and_cancel(tenant, "plain", [await self._create_unreachable_recipient(tenant)])

    async def _opt_out_during_retries(self, tenant: ChaosTenant) -> None:
        expectation = await self._send_stoppable_trigger(
            tenant, "plain", [id := await self._create_unreachable_recipient(tenant)]
        )
        await tenant.call("PATCH", f"/v1/recipients/{id}/preferences", {"channels": {"webhook": False}})
        expectation.stopped_at = time.time()

    async def _move_digest_time(self, tenant: ChaosTenant) -> None:
        """Move the daily digest time to the next minute, because a cluster has no test clock."""
        digest_time = datetime.now(UTC) + timedelta(seconds=55)
        await tenant.call("PATCH", "/v1/settings", {"digest_time": f"{digest_time:%H:%M}"})
