"""Resolves a source's kept secrets, and compares a source with the stored one."""

from typing import Any

from tocsin.diff import list_changes, list_secret_changes
from tocsin.models.base import KEEP
from tocsin.models.sources import SECRET_FIELDS, Source
from tocsin.models.versions import FieldChange
from tocsin_runtime.definitions.kept_secrets import reject_redirection, require_stored

_DESTINATION_INDEPENDENT_FIELDS = {"group_id", "sasl_username", "cert_pem", "username", "validate_json"}
"""The fields of `kafka` and `schema_registry` that may change while a secret in that section is kept."""


def keep_listed_secrets(body: Any) -> Any:
    """Keep each secret that `secrets` lists and that has no value, as in the body of a GET."""
    if not (isinstance(body, dict) and isinstance(body.get("secrets"), list)):
        return body
    for section, names in SECRET_FIELDS.items():
        if isinstance(fields := body.get(section), dict):
            listed = [name for name in names if f"{section}.{name}" in body["secrets"]]
            body = body | {section: fields | {name: KEEP for name in listed if fields.get(name) is None}}
    return body


def list_source_changes(before: Source | None, after: Source) -> list[FieldChange]:
    return [
        *list_changes(before.dump_without_secrets() if before else {}, after.dump_without_secrets()),
        *list_secret_changes(before.get_secrets() if before else {}, after.get_secrets()),
    ]


def resolve_kept_secrets(stored: Source | None, body: Source) -> Source:
    """Return `body` with the secrets of `stored` in place of KEEP. Raise a 400 error if that is unsafe."""
    stored_secrets, resolved = stored.get_secrets() if stored else {}, body.model_copy(deep=True)
    changes = [change for change in list_source_changes(stored, body) if not change.secret]
    for section in SECRET_FIELDS:
        fields = getattr(resolved, section) or ()
        kept_names = {f"{section}.{name}": name for name, value in fields if value == KEEP}
        require_stored(kept_names, stored_secrets)
        changed_paths = [
            change.path
            for change in changes
            if change.path.startswith(f"{section}.")
            and change.path.split(".")[1] not in _DESTINATION_INDEPENDENT_FIELDS
        ]
        reject_redirection(kept_names, changed_paths)
        for path, name in kept_names.items():
            setattr(fields, name, stored_secrets[path])
    return resolved
