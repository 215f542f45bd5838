"""The checker's rules for addresses, providers and explained non-delivery."""

import pytest

from chaos.checker import check_observations
from chaos.observations import (
    AddressChange,
    Expectation,
    Observations,
    ObservedAttempt,
    ObservedMessage,
    ObservedRun,
    ProviderCall,
)

OLD, NEW, INLINE, OTHER = (f"{name}@example.test" for name in ("old", "new", "inline", "bob"))
UNCHANGED = [AddressChange(OLD)]
# A call to OLD may arrive until time 116: `confirmed_at` (101), plus APPROVAL_SECONDS (10), plus the default
# `call_seconds` (5).
CHANGED = [AddressChange(OLD), AddressChange(NEW, requested_at=100, confirmed_at=101)]
REMOVED = [AddressChange(OLD), AddressChange(None, requested_at=100, confirmed_at=101)]


def make_call(at, address, outcome="accepted", provider="primary", *, is_accepted=None):
    """Return the provider's record of a call and the ledger's attempt for it."""
    is_accepted = outcome != "retry" if is_accepted is None else is_accepted
    return ProviderCall(at, "m", "email", "ana", (1,), is_accepted, 7, provider, address), ObservedAttempt(
        at - 0.1, outcome
    )


def find_violation_kinds(history, calls, status="sent", reason=None, freezes=(), **expectation_fields):
    message = ObservedMessage("m", "email", status, tuple(attempt for _, attempt in calls), reason=reason)
    observations = Observations(
        expectations=[Expectation(1, ["ana"], ("email",), "t", **expectation_fields)],
        provider_calls=[provider_call for provider_call, _ in calls],
        runs=[ObservedRun("t", "ana", "completed", (message,))],
        counts={status: 1},
        sender_freezes=list(freezes),
        addresses={("ana", "email"): history, ("bob", "email"): [AddressChange(OTHER)]},
    )
    return {violation.kind for violation in check_observations(observations).violations}


@pytest.mark.parametrize(
    ("history", "calls", "expected"),
    [
        pytest.param(UNCHANGED, [make_call(90, OTHER)], {"misdirected"}, id="another recipient's address"),
        pytest.param(
            UNCHANGED,
            [make_call(90, OTHER, "retry"), make_call(95, OLD)],
            {"misdirected"},
            id="a rejected call is checked too",
        ),
        pytest.param(CHANGED, [make_call(99, OLD, "retry"), make_call(102, NEW)], set(), id="new address"),
        pytest.param(CHANGED, [make_call(116, OLD)], set(), id="old address within the tolerance"),
        pytest.param(CHANGED, [make_call(117, OLD)], {"stale address"}, id="old address past the tolerance"),
        pytest.param(REMOVED, [make_call(117, OLD)], {"stale address"}, id="removed address"),
        pytest.param(CHANGED, [make_call(99, NEW)], {"stale address"}, id="address before it was saved"),
        pytest.param(
            CHANGED, [make_call(99, OLD, "unknown"), make_call(105, OLD)], set(), id="prompt resend"
        ),
        pytest.param(
            CHANGED, [make_call(99, OLD, "unknown"), make_call(130, OLD)], {"stale address"}, id="late resend"
        ),
        pytest.param(
            CHANGED,
            [make_call(99, OLD, "unknown"), make_call(105, NEW)],
            {"second address"},
            id="new address after an unknown attempt",
        ),
        pytest.param(
            CHANGED,
            [make_call(99, OLD, "unknown", is_accepted=False), make_call(105, NEW)],
            {"second address"},
            id="new address after an unknown attempt that the provider rejected",
        ),
        pytest.param(
            UNCHANGED,
            [make_call(90, OLD, "retry"), make_call(91, OLD, provider="failover")],
            set(),
            id="failover after a rejection",
        ),
        pytest.param(
            UNCHANGED,
            [make_call(90, OLD, "unknown"), make_call(91, OLD, provider="failover")],
            {"second provider"},
            id="failover after an unknown attempt",
        ),
        pytest.param(
            UNCHANGED,
            [make_call(90, OLD, "retry", is_accepted=True), make_call(91, OLD, provider="failover")],
            {"second provider", "duplicated"},
            id="failover after an accepted call recorded as retry",
        ),
        pytest.param(
            UNCHANGED,
            [make_call(90, OLD, "retry", is_accepted=True), make_call(91, OLD)],
            {"duplicated"},
            id="resend after an accepted call recorded as retry",
        ),
    ],
)
def test_each_call_is_checked_for_its_address_and_provider(history, calls, expected):
    assert find_violation_kinds(history, calls) == expected


@pytest.mark.parametrize(("address", "expected"), [(INLINE, set()), (NEW, {"misdirected"})])
def test_inline_address_is_unaffected_by_profile_change(address, expected):
    calls = [make_call(99, INLINE, "retry"), make_call(130, address)]

    assert find_violation_kinds(CHANGED, calls, inline_address=INLINE) == expected


@pytest.mark.parametrize(
    ("history", "status", "reason", "expectation_fields", "expected"),
    [
        (REMOVED, "skipped", "no_address", {}, set()),
        (REMOVED, "skipped", "opt_out", {}, {"lost"}),
        (CHANGED, "skipped", "no_address", {}, {"lost"}),
        (REMOVED, "skipped", "no_address", {"inline_address": INLINE}, {"lost"}),
        (UNCHANGED, "failed", "records_lost", {"failure_reason": "records_lost"}, set()),
        (UNCHANGED, "failed", "records_lost", {}, {"lost"}),
        (UNCHANGED, "queued", None, {"failure_reason": "records_lost"}, {"lost", "unfinished"}),
    ],
)
def test_non_delivery_requires_the_true_cause_in_the_ledger(
    history, status, reason, expectation_fields, expected
):
    assert find_violation_kinds(history, [], status, reason, **expectation_fields) == expected


@pytest.mark.parametrize(("outcome", "expected"), [("unknown", set()), ("retry", {"lost"})])
def test_only_an_unknown_attempt_explains_address_changed(outcome, expected):
    calls = [make_call(99, OLD, outcome, is_accepted=False)]

    assert find_violation_kinds(CHANGED, calls, "skipped", "address_changed") == expected


@pytest.mark.parametrize(
    ("freeze", "outcome", "status", "expected"),
    [
        ((102, 120), "unknown", "skipped", set()),
        ((102, 120), "accepted", "sent", {"stale address"}),
        ((102, 115), "unknown", "skipped", {"stale address"}),
    ],
)
def test_freeze_permits_only_the_interrupted_unknown_call_to_be_late(freeze, outcome, status, expected):
    assert find_violation_kinds(CHANGED, [make_call(121, OLD, outcome)], status, freezes=[freeze]) == expected
