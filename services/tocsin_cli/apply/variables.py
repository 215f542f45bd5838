"""Substitution of `${NAME}` in connection settings, which keeps secrets out of definition files.

Other fields are not substituted: a template could leak a secret to a recipient, and `${{ price }}` is valid
template text.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from tocsin.definitions import BaseDefinition
from tocsin.models.base import KEEP, FieldErrors, Json

URL_FIELDS = {"status_webhook": ("url",), "workspace": ("slack", "teams", "webhook")}
"""By kind, the URLs that may contain a secret although the API returns them."""
ALLOWLIST = "delivery_allowlist"
"""The setting whose entries may be such URLs."""
FIELDS_WITH_VARIABLES = {
    "provider": ("settings",),
    "source": ("kafka", "schema_registry"),
    "settings": (ALLOWLIST,),
    **URL_FIELDS,
}

_VARIABLE = re.compile(r"\$(\$?)\{([^{}]*)\}")


def has_credentials(url: str) -> bool:
    """Return whether `url` has a login, a query, or a path with a token, as a Slack webhook's has."""
    if "://" not in url:
        return False
    parts = urlsplit(url)
    return bool(parts.query or "@" in parts.netloc or re.search(r"[^/]{20}", parts.path))


def _map_strings(value: Any, path: str, transform: Callable[[str, str], str]) -> Any:
    if isinstance(value, dict):
        return {name: _map_strings(item, f"{path}.{name}", transform) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, f"{path}.{index}", transform) for index, item in enumerate(value)]
    return transform(path, value) if isinstance(value, str) else value


def _map_variable_fields(content: Json, transform: Callable[[str, str], str]) -> Json:
    names = FIELDS_WITH_VARIABLES.get(content["kind"], ())
    return content | {name: _map_strings(content[name], name, transform) for name in names if name in content}


def escape_variables(content: Json) -> Json:
    """Return the document from which substitution produces `content`."""
    return _map_variable_fields(content, lambda _, text: _VARIABLE.sub(_escape_match, text))


def _escape_match(match: re.Match[str]) -> str:
    return f"${match[0]}"


@dataclass
class VariableSubstitution:
    environment: Mapping[str, str]
    allow_unset: bool
    errors: FieldErrors = field(default_factory=dict)
    unresolved: set[str] = field(default_factory=set)
    """The paths that still contain a placeholder: KEEP or, with `allow_unset`, an unset variable."""

    def substitute_document(self, content: Json) -> Json:
        return _map_variable_fields(content, self.substitute_text)

    def substitute_text(self, path: str, text: str) -> str:
        return _VARIABLE.sub(partial(self._replace_match, path), text)

    def _replace_match(self, path: str, match: re.Match[str]) -> str:
        escaped, name = match.groups()
        if escaped:
            return match[0][1:]
        if match[0] == KEEP:
            error = None if match.string == KEEP else f"{KEEP} must be the whole value"
        elif not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            error = "write a variable as ${NAME}, or $${ for the characters ${"
        elif value := self.environment.get(name):
            return value
        else:
            error = None if self.allow_unset else f"the environment variable {name} is not set, or is empty"
        if error:
            self.errors.setdefault(path, []).append(error)
        self.unresolved.add(path)
        return match[0]


def find_kept_paths(definition: BaseDefinition) -> set[str]:
    """Return the paths of the fields that are KEEP, in a definition that was written in Python."""
    substitution = VariableSubstitution({}, allow_unset=True)
    if definition.kind in FIELDS_WITH_VARIABLES:
        _map_variable_fields(
            definition.model_dump(),
            lambda path, text: substitution.substitute_text(path, text) if text == KEEP else text,
        )
    return substitution.unresolved


def drop_placeholder_errors(errors: FieldErrors, unresolved: set[str]) -> FieldErrors:
    """Remove the errors that a placeholder could cause: those of its field and of the enclosing fields."""
    return {
        path: messages
        for path, messages in errors.items()
        if not any(f"{placeholder}.".startswith(f"{path}.") for placeholder in unresolved)
    }
