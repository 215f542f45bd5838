"""The checker's rules for the address and provider of each call. This module imports no Tocsin code."""

import math
from collections.abc import Iterator, Mapping, Sequence

from chaos.observations import AddressChange, Observations, ObservedMessage, ProviderCall

APPROVAL_SECONDS = 10


def _was_current(history: Sequence[AddressChange], address: str, start: float, end: float) -> bool:
    """Return whether, according to `history`, `address` may have been current between `start` and `end`."""
    replaced_times = [*(change.confirmed_at for change in history[1:]), math.inf]
    return any(
        change.address == address and change.requested_at <= end and start <= replaced_at
        for change, replaced_at in zip(history, replaced_times, strict=True)
    )


def _get_earliest_start(call: ProviderCall, message: ObservedMessage, observations: Observations) -> float:
    """Return the earliest time at which the sender may have started `call`.

    A sender that gets SIGSTOP during a call finishes writing the request after SIGCONT, and the attempt is
    recorded as `unknown`. Such a call may have started before the SIGSTOP.
    """
    started_at = call.at - observations.call_seconds
    for frozen_at, resumed_at in observations.sender_freezes if message.unknown_count else ():
        if frozen_at <= call.at <= resumed_at + observations.call_seconds:
            started_at = min(started_at, frozen_at - observations.call_seconds)
    return started_at


def check_destinations(
    observations: Observations,
    recipient: str,
    message: ObservedMessage,
    calls: Sequence[ProviderCall],
    inline_addresses: Mapping[int, str],
) -> Iterator[tuple[str, str]]:
    """Yield (kind, description) for each violation. `inline_addresses` is keyed by `Expectation.ref`."""
    history = observations.addresses.get((recipient, message.channel), [])
    for call in calls:
        started_at = _get_earliest_start(call, message, observations)
        if inline := {inline_addresses[ref] for ref in call.refs if ref in inline_addresses}:
            if inline != {call.address}:
                yield "misdirected", f"went to {call.address}, not to its inline address {sorted(inline)}"
        elif not any(change.address == call.address for change in history):
            yield "misdirected", f"went to {call.address}, which was never that recipient's address"
        elif not _was_current(history, call.address, started_at - APPROVAL_SECONDS, call.at):
            yield "stale address", f"went to {call.address} at {call.at:.3f}; the profile had {history}"

    # The destination must not change after the first call that a provider accepted or may have accepted.
    unknown_times = [attempt.at for attempt in message.attempts if attempt.outcome == "unknown"]
    pinned_at = min([math.inf, *unknown_times, *(call.at for call in calls if call.is_accepted)])
    pinned_calls = [call for call in calls if call.at >= pinned_at]
    if len(addresses := {call.address for call in pinned_calls}) > 1:
        yield "second address", f"may have been delivered to each of {sorted(addresses)}"
    if len(providers := {call.provider for call in pinned_calls}) > 1:
        yield "second provider", f"may have been delivered through each of {sorted(providers)}"
