"""Validates a provider definition. It does not need a running service, so the CLI also uses it."""

from urllib.parse import urlsplit

from pydantic import ValidationError

from tocsin.models.base import FieldErrors
from tocsin.models.channels import SENDER_CHANNELS
from tocsin.models.provider_settings import ProviderSettings, SmtpSettings
from tocsin.models.providers import Provider
from tocsin_runtime.errors import format_unexpected_error, group_field_errors
from tocsin_runtime.outbound import OutboundHttpClient
from tocsin_runtime.settings import is_internal_host
from tocsin_sender.providers import build_provider, load_provider_class


def validate_provider(definition: Provider) -> FieldErrors:
    """Return the validation errors of `definition`, by field."""
    if definition.channel not in SENDER_CHANNELS:
        return {"channel": [f"{definition.channel} needs no provider"]}
    try:
        channels = load_provider_class(definition.type).channels
    except ValueError as error:
        return {"type": [str(error)]}
    except Exception as error:
        return {"type": [f"the plug-in cannot be loaded: {format_unexpected_error(error)}"]}
    if definition.channel not in channels:
        return {"channel": [f"a provider of type {definition.type} sends {' or '.join(channels)}"]}
    try:
        build_provider(definition.type, definition.settings, OutboundHttpClient())
    except ValidationError as error:
        return group_field_errors(
            {**detail, "loc": ("settings", *detail["loc"])} for detail in error.errors()
        )
    except ValueError as error:
        return {"settings": [str(error)]}
    except Exception as error:
        return {"type": [f"the plug-in cannot be set up: {format_unexpected_error(error)}"]}
    return {}


def validate_for_production(settings: ProviderSettings) -> FieldErrors:
    """Return an error for each setting that would send plaintext to a host outside the internal network."""
    message = "in production, {} is only for a server in your own network; use {}"
    errors = {}
    if isinstance(settings, SmtpSettings) and settings.tls == "none" and not is_internal_host(settings.host):
        errors["settings.tls"] = [message.format("`none`", "starttls")]
    for name, value in (settings.dump_without_secrets() | settings.get_secrets()).items():
        is_plaintext = name.endswith(("url", "uri")) and str(value).lower().startswith("http://")
        if is_plaintext and not is_internal_host(urlsplit(value).hostname or ""):
            errors[f"settings.{name}"] = [message.format("http://", "https://")]
    return errors
