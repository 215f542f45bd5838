"""Resolves a provider's kept secrets, validates it, and compares it with the stored provider."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from pydantic import SecretStr

from tocsin.diff import dump_fields, list_changes, list_secret_changes
from tocsin.models.base import KEEP, Json
from tocsin.models.providers import Provider
from tocsin.models.versions import FieldChange
from tocsin_runtime.definitions.kept_secrets import reject_redirection, require_stored
from tocsin_runtime.http.auth import Caller
from tocsin_runtime.http.problems import build_validation_error
from tocsin_sender.accounts.cache import ProviderCache, read_definition
from tocsin_sender.accounts.validation import validate_for_production, validate_provider
from tocsin_sender.providers import load_provider_class
from tocsin_sender.providers.permissions import validate_for_tenant
from tocsin_sender.tables import ProviderRow

_DESTINATION_INDEPENDENT_SETTINGS = {
    *("from", "reply_to", "subject", "timeout", "connections", "ehlo_name", "bundle_id"),
    *("configuration_set", "message_stream", "messaging_service_sid", "topic_arn"),
    *("username", "password", "api_key", "server_token", "private_key", "verification_key"),
    *("oauth_client_secret", "oauth_refresh_token", "signature_secret"),
    *("webhook_username", "webhook_password", "webhook_secret", "webhook_signing_key"),
}
"""The settings that may change while a secret is kept. Any other, such as a plug-in's, could name a host."""


@dataclass(frozen=True)
class ProviderState:
    definition: Provider
    """Its `settings` are normalized, and exclude the secrets."""
    secrets: dict[str, str]

    @classmethod
    def from_row(cls, cache: ProviderCache, row: ProviderRow) -> Self:
        """Read as much of `row` as is valid, so that an unusable provider can be replaced or deleted."""
        definition, secrets = read_definition(row), {}
        with suppress(Exception):
            secrets = cache.decrypt_secrets(row)
            # Add the defaults of settings that are newer than the row.
            settings_model = load_provider_class(definition.type).settings_model
            definition.settings = settings_model.from_stored(
                definition.settings | secrets
            ).dump_without_secrets()
        return cls(definition, secrets)

    def dump_with_secrets(self) -> Json:
        """Return the form that the audit log and the ETag use."""
        secrets = {name: SecretStr(value) for name, value in self.secrets.items()}
        return dump_fields(self.definition) | {"settings": self.definition.settings | secrets}


def _key_by_path[T](settings: dict[str, T]) -> dict[str, T]:
    return {f"settings.{name}": value for name, value in settings.items()}


def list_provider_changes(before: ProviderState | None, after: ProviderState) -> list[FieldChange]:
    return [
        *list_changes(dump_fields(before.definition) if before else {}, dump_fields(after.definition)),
        *list_secret_changes(_key_by_path(before.secrets if before else {}), _key_by_path(after.secrets)),
    ]


def keep_listed_secrets(body: Any) -> Any:
    """Keep each secret that `secrets` lists and `settings` omits, as in the body of a GET."""
    match body:
        case {"secrets": list(names), "settings": dict(settings)}:
            return body | {"settings": {name: KEEP for name in names if isinstance(name, str)} | settings}
    return body


def _validate_state(caller: Caller, definition: Provider) -> ProviderState:
    if errors := validate_provider(definition):
        raise build_validation_error(errors)
    settings = load_provider_class(definition.type).settings_model.model_validate(definition.settings)
    if not caller.runtime.settings.development and (errors := validate_for_production(settings)):
        raise build_validation_error(errors)
    if errors := validate_for_tenant(settings, caller.tenant, caller.runtime.settings):
        raise build_validation_error(errors)
    public_definition = definition.model_copy(update={"settings": settings.dump_without_secrets()})
    return ProviderState(public_definition, settings.get_secrets())


def resolve_provider(caller: Caller, stored: ProviderState | None, body: Provider) -> ProviderState:
    """Return the state that saving `body` over `stored` results in. Raise a 400 error if it is invalid."""
    stored_secrets = stored.secrets if stored else {}
    kept = {name: stored_secrets.get(name) for name, value in body.settings.items() if value == KEEP}
    require_stored(_key_by_path(kept), _key_by_path(stored_secrets))
    if stored and stored.definition.type != body.type:
        reject_redirection(_key_by_path(kept), ["type"])
    state = _validate_state(caller, body.model_copy(update={"settings": body.settings | kept}))
    if (state.secrets.keys() & stored_secrets.keys()) - kept.keys():
        # Any result of comparing a supplied value with a stored secret would confirm a guess.
        caller.require_scope("manage", "comparing a secret")
    if stored and kept:
        changed_paths = [
            change.path
            for change in list_provider_changes(stored, state)
            if change.path.startswith("settings.")
            and change.path.removeprefix("settings.") not in _DESTINATION_INDEPENDENT_SETTINGS
        ]
        reject_redirection(_key_by_path(kept), changed_paths)
    return state
