"""Helpers for the policy tests."""

from tests.support.stack import wait_until
from tocsin_events import ids
from tocsin_events.control import AddressReport

ANA_PREFERENCES = "/v1/recipients/ana/preferences"
SENT = ("sent", None)
PHONE = "+442079460123"


async def trigger_and_get_outcomes(api, workflow, to="ana", count=1, **fields):
    """Trigger `workflow` and return the final status and reason of each of its `count` messages."""
    trigger_id = await api.trigger(workflow, to, **fields)
    return [
        (message["status"], message["reason"])
        for message in await api.wait_for_messages(count, trigger_id=trigger_id)
    ]


async def get_timeline_rules(api, message):
    timeline = (await api.get(f"/v1/messages/{message['id']}"))["timeline"]
    return [entry["rule"] for entry in timeline if entry.get("rule")]


async def create_token_api(api, recipient, **fields):
    return api.with_key((await api.post("/v1/tokens", {"recipient": recipient, **fields}))["token"])


async def list_suppressions(api, **filters):
    return (await api.get("/v1/suppressions", **filters))["items"]


async def emit_address_report(api, channel, address, report_type, **fields):
    event = AddressReport(
        id=ids.generate_id(),
        tenant=api.tenant,
        channel=channel,
        address=address,
        report_type=report_type,
        **fields,
    )
    await api.stack.emit(event)


async def wait_for_reports(api, recipient=None):
    """Wait until the earlier address reports for `recipient` have been handled.

    This emits a marker report and waits for its suppression. Reports with the same partition key are handled
    in order.
    """
    address = f"{ids.generate_id()}@marker.test"
    await emit_address_report(api, "email", address, "bounce", recipient=recipient)
    [marker] = await wait_until(lambda: list_suppressions(api, address=address))
    await api.delete(f"/v1/suppressions/{marker['id']}")


async def wait_for_suppression_count(api, count):
    async def has_count():
        return len(await list_suppressions(api)) == count

    await wait_until(has_count)
