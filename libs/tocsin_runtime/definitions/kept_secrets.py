"""The rules for `${KEEP}`, with which a request reuses a stored secret that it cannot read."""

from collections.abc import Collection

from tocsin.models.base import KEEP
from tocsin_runtime.http.problems import build_validation_error


def require_stored(kept_paths: Collection[str], stored_paths: Collection[str]) -> None:
    message = f"{KEEP} needs a stored secret, and this field has none; set its value"
    if errors := {path: [message] for path in kept_paths if path not in stored_paths}:
        raise build_validation_error(errors)


def reject_redirection(kept_paths: Collection[str], changed_paths: Collection[str]) -> None:
    """Raise a 400 error if a secret is kept while fields that determine its destination change.

    Otherwise the caller could obtain the secret, by having it sent to the caller's own server.
    """
    if kept_paths and changed_paths:
        message = f"changing {', '.join(sorted(changed_paths))} requires this secret again, instead of {KEEP}"
        raise build_validation_error({path: [message] for path in kept_paths})
