"""docs/configuration.md, from the settings."""

from datetime import timedelta
from typing import Any, Literal, get_args, get_origin

from pydantic import SecretStr
from pydantic.fields import FieldInfo

from tocsin.models.base import format_duration
from tocsin_cli.server.settings_loader import variables

_PAGE = """\
<!-- Written by `make generate` from scripts/generate/configuration.py and the settings. -->

# Configuration

Tocsin's processes take their settings from environment variables. Lists are separated by commas, and an
empty variable counts as unset. What belongs to a tenant, such as its providers, is set through the API.

| Variable | Default | |
|---|---|---|
{rows}

`TOCSIN_SETTINGS_FILE` names a file of `NAME=value` lines with more of them, which keeps secrets out of the
environment. A variable wins over the file. [operations.md](operations.md) has the `OTEL_*` variables, and
[running.md](running.md) what `tocsin up` fills in.

## What is refused

A service does not start, and says what to change, when:

- the database's URL, the secret key or the public URL is missing;
- a value is malformed, or a variable's name is a near miss, such as `TOCSIN_KAFKA_TLS`;
- Kafka's login is incomplete, or its certificates are missing or given without TLS;
- its tables are missing or old, or the secret key is not the one that the database was set up with.

In production it also refuses:

- a secret key with fewer than 10 different characters;
- a public URL with `http://`, or Kafka's mechanism `PLAIN` without TLS, unless the host is a private
  address, a name without a dot, or ends in `.localhost`, `.local`, `.internal` or `.svc`;
- a network in `TOCSIN_OUTBOUND__ALLOW` that holds a cloud's metadata address, as `0.0.0.0/0` does.

## tocsin check

`tocsin check` names all of those faults without starting a service, and exits with 1 if there are any. It
also names missing topics, and for each tenant the providers that are unusable and the channels that
[lack one](delivery.md#which-provider). It changes nothing.

| Command | Looks at |
|---|---|
| `tocsin check` | Everything, with the login of the database's owner |
| `tocsin check policy` | The settings, Kafka and that schema, with that service's login |
| `tocsin check --offline` | The settings alone |
"""


def _default(value: Any) -> str:
    if isinstance(value, SecretStr) or value in (None, "", [], {}):
        return ""
    return f"`{format_duration(value) if isinstance(value, timedelta) else str(value).lower()}`"


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [f"`{choice}`" for choice in get_args(annotation)]
    return [choice for member in get_args(annotation) for choice in _choices(member)]


def _row(name: str, field: FieldInfo) -> str:
    assert field.description, f"{name} needs a description"
    choices = _choices(field.annotation)
    one_of = f"{', '.join(choices[:-1])} or {choices[-1]}. " if choices else ""
    return f"| `{name}` | {_default(field.default)} | {one_of}{field.description} |"


def page() -> str:
    return _PAGE.format(rows="\n".join(_row(name, field) for name, field in variables()))
