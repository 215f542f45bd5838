"""API call definitions: request encoding, response parsing, retries and pagination."""

import json
import random
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple, cast
from urllib.parse import quote

import httpx
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from tocsin.errors import UnexpectedAnswer, Unreachable, build_api_error
from tocsin.models.base import Page, Problem, format_duration

AttemptOutcome = httpx.Response | httpx.RequestError

_CONNECT_ERRORS = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
_INITIAL_RETRY_DELAY_SECONDS = 0.25
_MAX_RETRY_DELAY_SECONDS = 10.0


def build_path(*segments: str | int) -> str:
    """Join `segments` into a path under /v1, escaping each so that an id cannot address another resource."""
    texts = [str(segment) for segment in segments]
    for text in texts:
        if text in ("", ".", "..") or "/" in text:
            raise ValueError(
                f"{text!r} cannot be an id or a key: it is empty, '.' or '..', or contains a slash"
            )
    return "/v1/" + "/".join(quote(text, safe="") for text in texts)


def drop_none(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _to_jsonable(value: Any) -> Any:
    if isinstance(value, BaseModel):  # Omit unset fields, because null clears a field in an update.
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True)
    if isinstance(value, timedelta):
        return format_duration(value)
    return dict(value) if isinstance(value, Mapping) else to_jsonable_python(value)


@cache
def get_type_adapter(value_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(value_type)


class Tagged[T](NamedTuple):
    """A resource and its ETag. Pass `etag` as `if_match` to a write, so that it overwrites no other edit."""

    value: T
    etag: str


@dataclass(frozen=True)
class ApiCall[T]:
    method: str
    path: str
    response_type: type[T] | None = None
    body: Any = None
    query: Mapping[str, Any] = field(default_factory=dict)
    content_type: str = "application/json"
    admin: bool = False
    idempotent: bool = True
    """Whether sending the request twice has the same effect as sending it once."""
    idempotency_key: str | None = None
    if_match: str | None = None
    if_none_match: str | None = None
    returns_etag: bool = False

    def with_etag(self) -> ApiCall[Tagged[T]]:
        return cast("ApiCall[Tagged[T]]", replace(self, returns_etag=True))

    def build_request(self, http: httpx.Client | httpx.AsyncClient, key: str) -> httpx.Request:
        headers, content = {"Authorization": f"Bearer {key}"}, None
        headers |= drop_none(**{"If-Match": self.if_match, "If-None-Match": self.if_none_match})
        if self.body is not None:
            headers["Content-Type"] = self.content_type
            content = json.dumps(self.body, default=_to_jsonable, ensure_ascii=False, separators=(",", ":"))
        return http.build_request(
            self.method,
            self.path,
            params=to_jsonable_python(drop_none(**self.query)),
            headers=headers,
            # Escape lone surrogates so that the server can report them as a validation error.
            content=content and content.encode(errors="backslashreplace"),
        )

    def parse_response(self, response: httpx.Response) -> T:
        if not response.is_success:
            raise build_api_error(_parse_problem(response), self.idempotency_key)
        if self.response_type is None:
            return cast(T, None)
        try:
            # Ignore unknown fields, which a newer server may add.
            value_type: Any = self.response_type
            value = get_type_adapter(value_type).validate_json(response.content or b"null", extra="ignore")
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"])) or "body"
            raise UnexpectedAnswer(
                f"cannot parse the response to {self.method} {self.path} ({location}: {first_error['msg']}); "
                "check the URL, and that this client is as new as the server"
            ) from error
        if not self.returns_etag:
            return cast(T, value)
        if "ETag" not in response.headers:
            raise UnexpectedAnswer(f"the response to {self.method} {self.path} has no ETag header")
        return cast(T, Tagged(value, response.headers["ETag"]))


def _parse_problem(response: httpx.Response) -> Problem:
    try:
        return Problem.model_validate_json(response.content, extra="ignore")
    except ValidationError:  # Not a problem document, such as a proxy's HTML error page.
        status, title = response.status_code, response.reason_phrase
        return Problem(title=title, status=status, detail=f"{response.url.host} returned {status} {title}")


class CallAttempts[T]:
    """The retry state of one call."""

    def __init__(self, call: ApiCall[T], retries: int) -> None:
        self._call = call
        self._retries = retries
        self._attempt_count = 0
        self._may_have_arrived = False

    def get_retry_delay(self, outcome: AttemptOutcome) -> float | None:
        """Return the seconds to wait before retrying, or None if `outcome` is final."""
        self._attempt_count += 1
        if isinstance(outcome, httpx.Response):
            is_transient = outcome.status_code in (408, 429, 500, 502, 503, 504)
            may_have_arrived, retry_after = outcome.status_code != 429, outcome.headers.get("Retry-After", "")
        else:
            is_transient, may_have_arrived, retry_after = True, not isinstance(outcome, _CONNECT_ERRORS), ""
        if (
            not is_transient
            or self._attempt_count > self._retries
            or (may_have_arrived and not self._call.idempotent)
        ):
            return None
        self._may_have_arrived |= may_have_arrived
        backoff = (
            _INITIAL_RETRY_DELAY_SECONDS * 2 ** min(self._attempt_count - 1, 10) * random.uniform(0.5, 1)
        )
        return float(
            min(max(backoff, int(retry_after) if retry_after.isdecimal() else 0), _MAX_RETRY_DELAY_SECONDS)
        )

    def get_result(self, outcome: AttemptOutcome) -> T:
        call = self._call
        if isinstance(outcome, httpx.RequestError):
            server = outcome.request.url.copy_with(raw_path=b"")
            cause = str(outcome) or type(outcome).__name__
            raise Unreachable(f"no response from {server}: {cause}", call.idempotency_key) from outcome
        is_already_deleted = call.method == "DELETE" and outcome.status_code == 404 and self._may_have_arrived
        return (
            cast(T, None)
            if is_already_deleted and call.response_type is None
            else call.parse_response(outcome)
        )


@dataclass(frozen=True)
class PagedQuery[T]:
    """A list request whose results are fetched one page at a time."""

    path: str
    item_type: type[T]
    query: Mapping[str, Any] = field(default_factory=dict)
    admin: bool = False

    def build_first_call(self) -> ApiCall[Page[T]]:
        page: Any = Page.__class_getitem__(self.item_type)
        return ApiCall(
            "GET", self.path, page, query={"limit": 200, **drop_none(**self.query)}, admin=self.admin
        )

    def build_next_call(self, page: Page[T]) -> ApiCall[Page[T]] | None:
        call = self.build_first_call()
        return replace(call, query={**call.query, "cursor": page.next}) if page.next else None
