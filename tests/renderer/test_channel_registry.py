"""Consistency of the channel registry with the models that are derived from it."""

import pytest

from tocsin.models import templates
from tocsin.models.base import CHANNELS
from tocsin.models.channels import ADDRESS_FIELDS, CHANNEL_SPECS
from tocsin.models.recipients import Profile


@pytest.mark.parametrize("channel", CHANNELS)
def test_spec_references_existing_fields_and_channels(channel):
    spec = CHANNEL_SPECS[channel]
    template_fields = getattr(templates, spec.template_model).model_fields
    assert {name for group in spec.required_fields for name in group} <= template_fields.keys()
    assert set(spec.fallback_channels) <= set(CHANNELS) - {channel}
    if spec.address:
        assert ADDRESS_FIELDS[spec.address.name] == spec.address
        assert spec.address.name in Profile.model_fields
