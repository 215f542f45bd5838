"""Removes link tokens from message content, for a credential that may not change preferences."""

import base64
import re

from pydantic_core import to_json

from tocsin.models.base import Model
from tocsin_runtime.security.tokens import Credential

_PREFERENCE_SCOPES = frozenset({"recipients", "support", "manage"})
# Markdown escapes `_` and `-` with a backslash.
_TOKEN_REMAINDER = r"(?:[A-Za-z0-9]|\\*+[_-])*+"


def _build_token_prefix(tenant: str) -> str:
    """Return the start of every link token of `tenant`. It is alphanumeric, so no escaping changes it."""
    payload_start = to_json([tenant, ""]).removesuffix(b'"]')
    return base64.urlsafe_b64encode(payload_start[: len(payload_start) // 3 * 3]).decode()


def redact_link_tokens[M: Model](credential: Credential, response: M) -> M:
    """Return `response`, without its link tokens unless `credential` can do all that they allow."""
    if credential.recipient is not None or not _PREFERENCE_SCOPES.isdisjoint(credential.scopes):
        return response
    pattern = _build_token_prefix(credential.tenant) + _TOKEN_REMAINDER
    text, token_count = re.subn(pattern, "redacted", response.model_dump_json())
    return response.from_stored_json(text) if token_count else response
