"""Optimistic concurrency with `ETag`, `If-Match` and `If-None-Match` (RFC 9110, section 13).

An ETag is a keyed hash of a resource's editable fields, so it needs no column and reveals no secret.
"""

import json
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Header, Request, Response
from pydantic import SecretStr

from tocsin_runtime.audit.changes import ResourceState, dump_state
from tocsin_runtime.http.auth import Caller
from tocsin_runtime.http.problems import HttpProblemError

_MAX_HEADER_LENGTH = 2000


def _drop_nulls(value: Any) -> Any:
    """Remove null fields, so that a new optional field or an explicit null does not change the ETag."""
    if isinstance(value, dict):
        return {name: _drop_nulls(item) for name, item in value.items() if item is not None}
    return [_drop_nulls(item) for item in value] if isinstance(value, list) else value


def _is_listed(etag: str | None, header: str) -> bool:
    """Accept the weak form of `etag`, because a proxy that compresses a response adds the prefix `W/`."""
    listed = {item.strip().removeprefix("W/").strip('"') for item in header.split(",")}
    return etag is not None and not listed.isdisjoint([etag.strip('"'), "*"])


@dataclass(frozen=True)
class EtagWriter:
    caller: Caller
    response: Response

    def compute(self, state: ResourceState) -> str | None:
        if (fields := dump_state(state)) is None:
            return None
        text = json.dumps(_drop_nulls(dict(fields)), sort_keys=True, default=SecretStr.get_secret_value)
        # The tenant is included, so that nobody can test a guessed secret by saving it in another tenant.
        return f'"{self.caller.runtime.vault.hash("etag", self.caller.tenant, text).hex()}"'

    def set(self, state: ResourceState) -> str | None:
        """Set the response's ETag to that of `state`, and return it."""
        if etag := self.compute(state):
            self.response.headers["ETag"] = etag
        return etag


@dataclass(frozen=True)
class WriteConditions:
    etag: EtagWriter
    if_match: str | None = None
    if_none_match: str | None = None

    def check(self, before: ResourceState, after: ResourceState) -> None:
        """Raise a 412 error unless the request may replace `before` with `after`, and set the ETag.

        Read `before` under the lock that serializes the resource's writes. `after` is None for a deletion.
        """
        new_etag = self.etag.set(after)
        if self.if_match is None and self.if_none_match is None:
            return
        current_etag = self.etag.compute(before)
        if self.if_none_match is not None and _is_listed(current_etag, self.if_none_match):
            raise HttpProblemError(412, "a resource with this key already exists; choose another key")
        if self.if_match is None or _is_listed(current_etag, self.if_match):
            return
        if current_etag is None:
            raise HttpProblemError(412, "this resource was deleted after you read it, or never existed")
        # A write that changes nothing loses no edit. It is usually the retry of a write that succeeded.
        if new_etag != current_etag:
            raise HttpProblemError(
                412, "this resource was changed after you read it; read it again, and repeat your change"
            )


async def _create_etag_writer(request: Request, response: Response) -> EtagWriter:
    return EtagWriter(request.scope["caller"], response)


Etag = Annotated[EtagWriter, Depends(_create_etag_writer)]


async def _parse_write_conditions(
    etag: Etag,
    if_match: Annotated[
        str | None,
        Header(
            alias="If-Match",
            max_length=_MAX_HEADER_LENGTH,
            description="The `ETag` of an earlier response. The status is 412 if the resource has changed.",
        ),
    ] = None,
    if_none_match: Annotated[
        str | None,
        Header(
            alias="If-None-Match",
            max_length=_MAX_HEADER_LENGTH,
            description="With `*`, the status is 412 if the resource exists.",
        ),
    ] = None,
) -> WriteConditions:
    return WriteConditions(etag, if_match, if_none_match)


Preconditions = Annotated[WriteConditions, Depends(_parse_write_conditions)]
