"""The classification of each vendor's documented error responses."""

import time
from email.utils import formatdate

import pytest

from tests.providers.support.deliveries import build_delivery
from tests.providers.support.vendor_server import SIGNING_SECRET, ScriptedResponse
from tocsin_sender.providers import AccountFault, DeadAddress, Rejected, Retry, SenderRejected, Unknown


def build_twilio_error(code, status=400):
    return ScriptedResponse(status, {"code": code, "message": "The 'To' number 442079460123 is refused"})


def build_fcm_error(status, code, message="Refused", field=None):
    details = [{"@type": "type.googleapis.com/google.firebase.fcm.v1.FcmError", "errorCode": code}]
    if field:
        details.append(
            {"@type": "type.googleapis.com/google.rpc.BadRequest", "fieldViolations": [{"field": field}]}
        )
    return ScriptedResponse(status, {"error": {"code": status, "message": message, "details": details}})


def build_slack_error(error):
    return ScriptedResponse(200, {"ok": False, "error": error})


def build_telegram_error(status, description, **parameters):
    return ScriptedResponse(
        status, {"ok": False, "error_code": status, "description": description, "parameters": parameters}
    )


def build_dashamail_error(status, code, **details):
    return ScriptedResponse(status, {"error": {"code": code, "message": "Refused", "details": details}})


NON_VENDOR_RESPONSE = ScriptedResponse(200, "<html>Welcome</html>")

FAILURES = {
    ("sendgrid", "email"): [
        (
            ScriptedResponse(400, {"errors": [{"message": "Bad subject"}]}),
            Rejected,
            {"error": "HTTP 400: Bad subject"},
        ),
        (ScriptedResponse(401, {"errors": [{"message": "The grant is invalid"}]}), AccountFault, {}),
        (
            ScriptedResponse(403, {"errors": [{"message": "Not a verified Sender Identity"}]}),
            AccountFault,
            {},
        ),
        (ScriptedResponse(413, "<html>Too large</html>"), Rejected, {}),
    ],
    ("resend", "email"): [
        (ScriptedResponse(409, {"name": "concurrent_idempotent_requests"}), Unknown, {}),
        (ScriptedResponse(409, {"name": "invalid_idempotent_request"}), Rejected, {}),
        (
            ScriptedResponse(429, {"name": "daily_quota_exceeded"}, {"retry-after": "7200"}),
            Retry,
            {"after": 7200},
        ),
        (
            ScriptedResponse(403, {"name": "validation_error", "message": "Domain not verified"}),
            AccountFault,
            {},
        ),
        (NON_VENDOR_RESPONSE, Unknown, {}),
    ],
    ("dashamail", "email"): [
        (build_dashamail_error(402, 35), AccountFault, {}),
        (build_dashamail_error(422, 52), AccountFault, {}),
        (build_dashamail_error(422, 6), Rejected, {}),
        (build_dashamail_error(429, 58, retry_after=30), Retry, {"after": 30}),
        (ScriptedResponse(200, {"response": {"msg": {"err_code": 6, "text": "Bad email"}}}), Rejected, {}),
        (NON_VENDOR_RESPONSE, Unknown, {}),
    ],
    ("twilio", "sms"): [
        (
            build_twilio_error(21211),
            DeadAddress,
            {"error": "HTTP 400: 21211: The 'To' number *** is refused"},
        ),
        (build_twilio_error(21610), DeadAddress, {"report_type": "opt_out"}),
        (build_twilio_error(21408), SenderRejected, {}),
        (build_twilio_error(21606), SenderRejected, {}),
        (build_twilio_error(21661), AccountFault, {}),
        (build_twilio_error(20003, 401), AccountFault, {}),
        (build_twilio_error(30001), Retry, {}),
        (ScriptedResponse(429, {"code": 21611}, {"Retry-After": "300"}), Retry, {"after": 300}),
        (ScriptedResponse(201, {"sid": "SM1", "status": "failed", "error_code": 30007}), Rejected, {}),
    ],
    ("twilio", "whatsapp"): [
        (build_twilio_error(63003), DeadAddress, {"report_type": "bounce"}),
        (build_twilio_error(63016), SenderRejected, {}),
    ],
    ("fcm", "push"): [
        (build_fcm_error(404, "UNREGISTERED"), DeadAddress, {"report_type": "dead_device"}),
        (build_fcm_error(400, "INVALID_ARGUMENT", field="message.token"), SenderRejected, {}),
        (build_fcm_error(400, "INVALID_ARGUMENT", "Android message is too big"), Rejected, {}),
        (build_fcm_error(400, "INVALID_ARGUMENT", field="message.data[0].value"), Rejected, {}),
        (
            ScriptedResponse(404, {"error": {"status": "NOT_FOUND", "message": "No such project"}}),
            AccountFault,
            {},
        ),
        (ScriptedResponse(503, {"error": {"details": ["busy", {"@type": 7}]}}), Retry, {}),
        (build_fcm_error(403, "SENDER_ID_MISMATCH"), SenderRejected, {}),
        (build_fcm_error(401, "THIRD_PARTY_AUTH_ERROR"), SenderRejected, {}),
        (build_fcm_error(429, "QUOTA_EXCEEDED"), Retry, {"after": 60}),
    ],
    ("http_push", "push"): [
        (ScriptedResponse(410), DeadAddress, {"report_type": "dead_device"}),
        (ScriptedResponse(404), AccountFault, {}),
    ],
    ("web_push", "web_push"): [
        (ScriptedResponse(404), DeadAddress, {"report_type": "dead_device"}),
        (ScriptedResponse(410), DeadAddress, {"report_type": "dead_device"}),
        (ScriptedResponse(413), Rejected, {}),
        (ScriptedResponse(403), SenderRejected, {}),
        (ScriptedResponse(400, {"reason": "VapidPkHashMismatch"}), SenderRejected, {}),
    ],
    ("slack", "slack"): [
        (build_slack_error("channel_not_found"), SenderRejected, {}),
        (build_slack_error("is_archived"), Rejected, {}),
        (build_slack_error("restricted_action"), SenderRejected, {}),
        (build_slack_error("invalid_auth"), AccountFault, {}),
        (build_slack_error("not_in_channel"), SenderRejected, {}),
        (build_slack_error("invalid_blocks"), Rejected, {}),
        (build_slack_error("ratelimited"), Retry, {}),
        (build_slack_error("internal_error"), Unknown, {}),
        (NON_VENDOR_RESPONSE, Unknown, {}),
    ],
    ("slack", "slack_webhook"): [
        (ScriptedResponse(404, "no_service"), DeadAddress, {"error": "HTTP 404: no_service"}),
        (ScriptedResponse(410, "channel_is_archived"), DeadAddress, {}),
        (ScriptedResponse(403, "action_prohibited"), Rejected, {}),
    ],
    ("teams", "teams"): [(ScriptedResponse(401, {"error": {"code": "AuthorizationFailed"}}), Rejected, {})],
    ("telegram", "telegram"): [
        (build_telegram_error(403, "Forbidden: bot was blocked by the user"), Rejected, {}),
        (build_telegram_error(403, "Forbidden: user is deactivated"), DeadAddress, {}),
        (build_telegram_error(400, "Bad Request: chat not found"), SenderRejected, {}),
        (
            build_telegram_error(403, "Forbidden: bot can't initiate conversation with a user"),
            SenderRejected,
            {},
        ),
        (build_telegram_error(400, "Bad Request: can't parse entities"), Rejected, {}),
        (build_telegram_error(401, "Unauthorized"), AccountFault, {}),
        (build_telegram_error(429, "Too Many Requests", retry_after=35), Retry, {"after": 35}),
    ],
    ("webhook", "webhook"): [
        (ScriptedResponse(410), DeadAddress, {}),
        (ScriptedResponse(422, {"input": "the message, echoed"}), Retry, {"error": "HTTP 422"}),
        (ScriptedResponse(302, headers={"Location": "/webhook/elsewhere"}), Retry, {}),
        (ScriptedResponse(429, headers={"Retry-After": "1e99"}), Retry, {"after": 86_400}),
        (ScriptedResponse(429, headers={"Retry-After": "-5"}), Retry, {"after": 0}),
        (ScriptedResponse(429, headers={"Retry-After": "nan"}), Retry, {"after": None}),
        (ScriptedResponse(429, headers={"Retry-After": "soon"}), Retry, {"after": None}),
    ],
}


@pytest.mark.parametrize(
    ("type", "kind", "response", "expected", "details"),
    [(*route, *case) for route, cases in FAILURES.items() for case in cases],
)
async def test_documented_vendor_error_maps_to_expected_result(
    create_provider, vendors, type, kind, response, expected, details
):
    vendors.queue_responses(response)
    message = build_delivery(kind.removesuffix("_webhook"))
    result = await create_provider(type).send(message, vendors.get_address(kind), secrets=[SIGNING_SECRET])
    assert isinstance(result, expected)
    assert {name: getattr(result, name) for name in details} == details
    assert len(vendors.received) == 1


async def test_absolute_retry_time_is_converted_to_seconds(create_provider, vendors):
    retry_at = time.time() + 600
    vendors.queue_responses(
        ScriptedResponse(429, headers={"X-RateLimit-Reset": str(int(retry_at))}),
        ScriptedResponse(503, headers={"Retry-After": formatdate(retry_at, usegmt=True)}),
    )
    for _ in range(2):
        result = await create_provider("sendgrid").send(build_delivery("email"), "ana@example.test")
        assert result.after == pytest.approx(600, abs=30)
