import json
from datetime import UTC, datetime

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from minijinja import safe

from tocsin.models.content import Content
from tocsin_events.messages import (
    Hold,
    InboxHold,
    PolicyHold,
    PolicyRecheckResponse,
    RecheckAllowed,
    RecheckDenied,
    RecheckHeld,
    RecheckReplaced,
    SenderHold,
)
from tocsin_events.runs import PolicyRequest, RawContent, WorkflowRun
from tocsin_runtime.bus import BusRecord

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(JSON, st.datetimes(timezones=st.just(UTC)))
@example([10**190, -(10**30), {"none": None}, "two\nlines", safe("<b>")], datetime.max.replace(tzinfo=UTC))
def test_event_round_trips_through_single_line_json(value, accepted_at):
    raw_content = RawContent(channels=["webhook"], category="news", content=Content(payload=value))
    fields = {"id": "1", "tenant": "t", "recipient": "ana", "workflow": "news", "lane": "normal"}
    event = PolicyRequest(
        run=WorkflowRun(
            **fields, version=1, accepted_at=accepted_at, data={"value": value}, raw_content=raw_content
        )
    )

    record = BusRecord.from_event(event, event.get_topic_and_lane()[0])

    assert b"\n" not in record.value
    assert BusRecord(record.topic, record.key, record.value).decode() == event


@pytest.mark.parametrize("topic", ["outbox", "table:holds", "tocsin.unknown"])
def test_topic_without_event_type_raises_decoding_error(topic):
    with pytest.raises(ValueError, match="no event type"):
        BusRecord(topic, b"", b"{}").decode()


IDENTITY = {
    "id": "1",
    "tenant": "t",
    "recipient": "ana",
    "workflow": "news",
    "version": 1,
    "lane": "normal",
    "accepted_at": "2027-01-01T00:00:00Z",
}
MESSAGE = {"v": 1, "envelope": IDENTITY | {"category": "news", "step": "sms", "channel": "sms"}, "pass_no": 2}
RENDER_REQUEST = MESSAGE | {"cleared_at": 0.0, "to": [], "template": "news", "data": {}, "recipient": {}}
RESPONSE = MESSAGE | {"asked_at": 1.5, "decided_at": 3}
HOLD = MESSAGE | {"reason": "paused", "decided_at": 3}


@pytest.mark.parametrize(
    ("variant", "document"),
    [
        (RecheckAllowed, RESPONSE | {"action": "go", "to": ["+442079460123"]}),
        (RecheckHeld, RESPONSE | {"action": "hold", "reason": "paused", "rule": "pause"}),
        (RecheckDenied, RESPONSE | {"action": "end", "status": "skipped", "reason": "preference"}),
        (RecheckReplaced, RESPONSE | {"action": "replace", "replacement": RENDER_REQUEST}),
        (
            PolicyHold,
            HOLD | {"decide": {"v": 1, "run": IDENTITY | {"data": {}}}, "digest": "daily", "group": "a"},
        ),
        (SenderHold, HOLD | {"wake": MESSAGE}),
        (InboxHold, HOLD | {"delivery": MESSAGE | {"cleared_at": 0.0, "to": [], "content": {"text": "Hi"}}}),
    ],
)
def test_variant_round_trips_the_released_json(variant, document):
    event = BusRecord(variant.build_topic_name("sms", "normal"), b"", json.dumps(document).encode()).decode()
    assert type(event) is variant
    assert json.loads(event.to_json()) == document


@pytest.mark.parametrize(
    ("event_class", "document"),
    [
        (Hold, HOLD),
        (PolicyRecheckResponse, RESPONSE),
        (PolicyRecheckResponse, RESPONSE | {"action": "go", "v": 2}),
    ],
)
def test_unknown_variant_or_version_raises_decoding_error(event_class, document):
    with pytest.raises(ValueError, match=r"`decide`|`action`|`\$\.v`"):
        event_class.from_json(json.dumps(document).encode())
