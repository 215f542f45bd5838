"""Writing a tenant's saved definitions as files that `tocsin apply` reads back without a change."""

import re
from collections.abc import Iterator
from hashlib import sha256
from itertools import filterfalse
from pathlib import Path

from tocsin.definitions import DEFINITION_CLASSES
from tocsin.models.base import KEEP, Json
from tocsin_cli.apply.saved import SavedDefinitions, parse_saved
from tocsin_cli.apply.variables import ALLOWLIST, URL_FIELDS, escape_variables, has_credentials
from tocsin_runtime.definitions.yaml_format import format_yaml

_PORTABLE_NAME = re.compile(r"(?!(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$))[a-z0-9_][a-z0-9_.-]{0,99}")
"""A file name that Windows allows, and that cannot collide on a file system that ignores case."""


def build_document(kind: str, key: str, saved_fields: Json) -> Json:
    """Return the file content for a saved definition: no defaults, and KEEP in place of each secret."""
    fields = parse_saved(kind, key, saved_fields).model_dump(mode="json", exclude_defaults=True)
    document = escape_variables({"kind": kind} | ({"key": key} if key else {}) | fields)
    for name in URL_FIELDS.get(kind, ()):
        if has_credentials(document.get(name, "")):
            document[name] = KEEP
    if any(map(has_credentials, patterns := document.get(ALLOWLIST, ()))):
        document[ALLOWLIST] = [*filterfalse(has_credentials, patterns), KEEP]
    for path in saved_fields.get("secrets", ()):
        section, name = ("settings", path) if kind == "provider" else path.split(".")
        document.setdefault(section, {})[name] = KEEP
    return document


def build_file_path(kind: str, key: str) -> Path:
    collection = DEFINITION_CLASSES[kind].collection
    if not key:
        return Path(f"{collection}.yaml")
    if not _PORTABLE_NAME.fullmatch(key):
        key = f"{re.sub(r'[^a-z0-9_-]', '_', key.lower())[:60]}+{sha256(key.encode()).hexdigest()[:10]}"
    return Path(collection, f"{key}.yaml")


def iter_files(saved: SavedDefinitions, kind: str, tenant: str | None) -> Iterator[tuple[Path, str]]:
    """Yield the relative path and the text of each definition of `kind`. `tenant` selects the sources."""
    if kind == "source":
        definitions = {
            source.key: source.model_dump(mode="json") for source in saved.client.sources.list(tenant=tenant)
        }
    else:
        definitions = saved.list_definitions(kind)
    for key, fields in definitions.items():
        yield build_file_path(kind, key), format_yaml(build_document(kind, key, fields))


def find_exported_files(directory: Path, kind: str) -> list[Path]:
    """Return the files in `directory` that an export of `kind` could have written."""
    collection = DEFINITION_CLASSES[kind].collection
    return [*directory.glob(f"{collection}.yaml"), *directory.glob(f"{collection}/*.yaml")]
