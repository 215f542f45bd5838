"""A fault that changes or removes a recipient's address while a message to it is being retried."""

import asyncio
import math
import secrets
import time
from typing import NamedTuple

from chaos.destination_rules import APPROVAL_SECONDS
from chaos.experiment import Experiment
from chaos.faults.catalog import Fault
from chaos.infrastructure.mock_providers import FailureMode
from chaos.polling import poll_until


class _AddressChangeCase(NamedTuple):
    response: FailureMode
    """The response to calls to the first address. 429 is a rejection, and 5xx makes the attempt `unknown`."""
    removes_address: bool = False
    is_inline: bool = False


_CASES = (
    _AddressChangeCase("429"),
    _AddressChangeCase("429", removes_address=True),
    _AddressChangeCase("429", is_inline=True),
    _AddressChangeCase("429", removes_address=True, is_inline=True),
    _AddressChangeCase("5xx"),
    _AddressChangeCase("5xx", removes_address=True),
)
_WORKFLOWS = {"webhook": "plain", "email": "email"}


async def _run_case(experiment: Experiment, channel: str, case: _AddressChangeCase) -> bool:
    """Send a message on `channel` to a failing address, then change or remove the recipient's address.

    Return whether a provider received a call to the failing address before the change.
    """
    providers, traffic, tenant = experiment.providers, experiment.traffic, experiment.traffic.tenants[0]
    recipient = f"r{secrets.token_hex(6)}"
    stored_address, inline_address, new_address = (
        f"{recipient}.{label}@{tenant.name}.test"
        if channel == "email"
        else f"{providers.url}/{tenant.name}/{recipient}.{label}"
        for label in ("stored", "inline", "new")
    )
    first_address = inline_address if case.is_inline else stored_address
    providers.address_faults[first_address] = case.response, math.inf
    await tenant.set_address(recipient, channel, stored_address)
    expectation, trigger = traffic.build_trigger(_WORKFLOWS[channel], [recipient])
    if case.is_inline:
        expectation.inline_address = inline_address
        trigger["to"] = [{"id": recipient, channel: inline_address}]
    await traffic.send_triggers(tenant, (expectation, trigger))

    async def has_received_call() -> bool:
        return first_address in providers.called_addresses

    is_retrying = await poll_until(20, has_received_call)
    await tenant.set_address(recipient, channel, None if case.removes_address else new_address)
    if not case.is_inline:  # The message may correctly end as `skipped`.
        traffic.stop_awaiting(expectation)
    # `first_address` fails for longer than the checker tolerates calls to a replaced address, so a sender
    # that ignores the change causes a `stale address` violation. The address then recovers, so that a message
    # with an inline address can be delivered.
    recovers_at = time.time() + APPROVAL_SECONDS + providers.call_seconds + 1
    providers.address_faults[first_address] = case.response, recovers_at
    return is_retrying


def build_address_change_fault() -> Fault:
    """Build a fault that runs every address change case on each channel.

    The fault ends when the changes are saved, so the messages' retries overlap the faults of the next round.
    """

    async def inject(experiment: Experiment) -> bool:
        cases = [_run_case(experiment, channel, case) for channel in _WORKFLOWS for case in _CASES]
        return any(await asyncio.gather(*cases))

    return Fault("Address changed or removed during retries", "addresses", 10, inject)
