"""Runs the sender alone, with a policy stub whose recheck responses each test configures."""

import asyncio
import time
from contextlib import asynccontextmanager

from tests.support.stack import TenantApi, run_stack, wait_until
from tocsin.models.content import Content
from tocsin.models.statuses import PENDING_STATUSES
from tocsin_events.messages import (
    Delivery,
    PolicyRecheckRequest,
    RecheckAllowed,
    RecheckDenied,
    RecheckHeld,
    RecheckReplaced,
)
from tocsin_events.outcomes import Outcome
from tocsin_runtime.bus import BusRecord

CONTENT = Content(subject="Deal won", title="Deal won", text="We won.", payload={"deal": 7})
RESPONSE_TYPES = {"go": RecheckAllowed, "hold": RecheckHeld, "end": RecheckDenied, "replace": RecheckReplaced}
ADDRESSES = {"email": ["ana@example.test"], "sms": ["+442079460123"], "console": []}


def build_recheck_response(recheck, action="go", **fields):
    request_fields = {
        "envelope": recheck.envelope,
        "sequence": recheck.sequence,
        "requested_at": recheck.requested_at,
    }
    return RESPONSE_TYPES[action](policy_revision=1, **request_fields | fields)


async def _respond_to_rechecks(stack, subscription):
    while True:
        policy_responses = []
        for record in await subscription.poll():
            recheck = record.decode()
            if (fields := stack.policy_responses.get(recheck.envelope.tenant, {})) is not None:
                policy_responses.append(build_recheck_response(recheck, **fields))
        await stack.host.bus.publish(
            [
                BusRecord.from_event(response, response.get_topic_and_lane()[0])
                for response in policy_responses
            ]
        )
        subscription.acknowledge()


@asynccontextmanager
async def run_sender(postgres, **options):
    async with run_stack(postgres, names=["sender"], **options) as stack:
        stack.policy_responses = {}
        subscription = stack.host.bus.subscribe("policy", [PolicyRecheckRequest.build_topic_name("", "")])
        await subscription.start()
        policy = asyncio.create_task(_respond_to_rechecks(stack, subscription))
        try:
            yield stack
        finally:
            policy.cancel()
            await subscription.close()


class SenderTenant(TenantApi):
    @classmethod
    async def create(cls, stack):
        api = await stack.create_tenant()
        return cls(stack, api.tenant, api.key)

    def on_replica(self, replica):
        return SenderTenant(replica, self.tenant, self.key)

    def set_policy_response(self, action="go", **fields):
        """Set the policy stub's response for this tenant. If `action` is None, the stub does not respond."""
        self.stack.policy_responses[self.tenant] = action and {"action": action, **fields}

    def build_delivery(self, channel, *to, age=0, extra=None, **envelope):
        fields = {"to": [*to] or ADDRESSES[channel], "content": CONTENT, "approved_at": time.time() - age}
        return Delivery(
            envelope=self.build_envelope(channel, **envelope), sequence=2, **fields | (extra or {})
        )

    async def send(self, channel, *to, **options):
        delivery = self.build_delivery(channel, *to, **options)
        await self.stack.emit(delivery)
        return delivery.envelope.id

    async def send_many(self, count, channel, *to, **options):
        await self.stack.emit(*[self.build_delivery(channel, *to, **options) for _ in range(count)])

    async def save_provider(self, vendors, type, channel, key="main", **fields):
        body = {"channel": channel, "type": type, "settings": vendors.get_settings(type), **fields}
        return await self.put(f"/v1/providers/{key}", body)

    def list_outcomes(self, message_id):
        outcomes = {
            outcome.sequence: outcome
            for outcome in self.list_published_events(Outcome)
            if outcome.envelope.id == message_id
        }
        return [outcomes[sequence] for sequence in sorted(outcomes)]

    def list_attempts(self, message_id):
        return [attempt for outcome in self.list_outcomes(message_id) for attempt in outcome.attempts or []]

    async def wait_for_status(self, message_id, status, attempts=None):
        def find_matching_outcome():
            list_outcomes = self.list_outcomes(message_id)
            has_status = list_outcomes and list_outcomes[-1].status == status
            return (
                has_status and attempts in (None, len(self.list_attempts(message_id))) and list_outcomes[-1]
            )

        try:
            return await wait_until(find_matching_outcome, 10)
        except AssertionError:
            raise AssertionError(
                [(outcome.status, outcome.reason) for outcome in self.list_outcomes(message_id)]
            ) from None

    async def wait_for_terminal_outcomes(self, count):
        return await self.wait_for_events(
            Outcome, count, lambda outcome: outcome.status not in PENDING_STATUSES
        )

    async def count_rows(self, table="deliveries", where="true"):
        sql = f"SELECT count(*) FROM {table} WHERE tenant = $1 AND {where}"
        return await self.stack.runtimes["sender"].db.fetchval(sql, self.tenant)
