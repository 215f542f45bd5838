"""Requests and test callbacks conform to the vendors' published schemas. Skipped without the schemas."""

import json

import pytest

from tests.providers.specs import needs_specs, validate_schema
from tests.providers.support.callbacks import build_resend_callback
from tests.providers.support.deliveries import MESSAGE_ID, build_delivery

pytestmark = needs_specs


@pytest.mark.parametrize(
    ("provider_type", "channel"),
    [("sendgrid", "email"), ("resend", "email"), ("twilio", "sms"), ("twilio", "whatsapp"), ("fcm", "push")],
)
async def test_request_matches_vendor_schema(create_provider, vendors, provider_type, channel):
    await create_provider(provider_type).send(build_delivery(channel), vendors.get_address(channel))
    [request] = vendors.received
    validate_schema(provider_type, request.data)


def test_resend_test_callback_matches_vendor_schema():
    validate_schema("EmailDeliveredEvent", json.loads(build_resend_callback(MESSAGE_ID, "delivered").body))
