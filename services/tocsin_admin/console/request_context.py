"""The context of an authenticated console request."""

import hmac
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Annotated, Any, NamedTuple
from zoneinfo import ZoneInfo

from fastapi import Depends, Request, Response
from fastapi.responses import RedirectResponse
from pydantic_core import to_json

from tocsin.models.admin import expand_scopes
from tocsin_admin.api_client import ApiClientFactory, InternalApiClient
from tocsin_admin.console import sessions
from tocsin_admin.console.submissions import DuplicateSubmissionError, FormSubmission
from tocsin_admin.routes.clock import get_clock_disabled_reason
from tocsin_admin.tables import SessionRow
from tocsin_admin.web import html
from tocsin_admin.web.forms import PostedForm
from tocsin_admin.web.routing import PAGE_CONTEXT, RedirectError, render_other_page
from tocsin_runtime.http.auth import AnonymousCaller
from tocsin_runtime.http.problems import HttpProblemError, build_field_error
from tocsin_runtime.runtime import Runtime
from tocsin_runtime.security.tokens import Credential

PAGE_SIZE = 50
_NOTICE_COOKIE = "tocsin_notice"
_SELECT_TENANT = "SELECT name, deleted FROM tenants WHERE id = $1"
_FAILED_REQUEST = "failed_console_request"
"""The scope key of the failed POST request for which a page is rendered again."""


class Notice(NamedTuple):
    """What an action passes to the page that it redirects to."""

    text: str = ""
    created_id: str | None = None


def is_console_url(url: str) -> bool:
    return bool(re.fullmatch(r"/console(?:[/?][!-~]*)?", url))


@dataclass
class _ConsoleRequest:
    runtime: Runtime
    request: Request
    session: SessionRow
    credential: Credential
    tenant_name: str | None
    """None if the session uses the admin key and has no active tenant."""
    form: PostedForm
    problem: HttpProblemError | None = field(default=None, init=False)
    _submission: FormSubmission | None = field(default=None, init=False)

    @property
    def scopes(self) -> set[str]:
        """The session's scopes, including the implied ones."""
        return expand_scopes(self.credential.scopes)

    @property
    def csrf_token(self) -> str:
        return sessions.compute_csrf_token(self.runtime, self.session)

    @property
    def page_url(self) -> str:
        return _get_page_url(self.request, self.form)

    @property
    def is_admin(self) -> bool:
        return not self.session.key_tenant

    @property
    def tenant(self) -> str:
        if self.tenant_name is None:
            raise RedirectError(RedirectResponse(html.build_url("tenants"), 303))
        return self.session.active_tenant

    @property
    def api(self) -> InternalApiClient:
        """A client with the session's scopes, so the console cannot exceed its key or role."""
        credential = replace(self.credential, tenant=self.tenant)
        return self._build_client(self.runtime.keys.issue_internal_key(credential))

    @property
    def admin_api(self) -> InternalApiClient:
        if not self.is_admin:
            raise HttpProblemError(403, "this page requires the admin key; sign out and sign in with it")
        return self._build_client(self.runtime.keys.issue_admin_key())

    def _build_client(self, key: str) -> InternalApiClient:
        return self.runtime.get_component(ApiClientFactory).create_client(self.request, key)

    def get_query_params(self, *names: str) -> dict[str, str]:
        params = self.request.query_params
        return {name: value for name in names if (value := params.get(name, "").strip())}

    @property
    def pagination(self) -> dict[str, Any]:
        return {"limit": PAGE_SIZE, **self.get_query_params("cursor")}

    async def get_time_zone(self) -> str:
        return (
            await self.runtime.definitions.get_settings(self.runtime.db, self.session.active_tenant)
        ).time_zone

    async def parse_local_time(self, name: str, text: str) -> str:
        """Convert the `datetime-local` field `name` from the tenant's time zone to an RFC 3339 timestamp."""
        try:
            value = datetime.fromisoformat(text)
        except ValueError:
            raise build_field_error(name, "enter a date and time, such as 2026-10-28T20:00") from None
        return value.replace(tzinfo=value.tzinfo or ZoneInfo(await self.get_time_zone())).isoformat()

    @contextmanager
    def capture_errors(self) -> Iterator[None]:
        """Catch an HttpProblemError and store it in `problem`.

        `render_page` then displays the error, and fills the form with the posted values.
        """
        try:
            yield
        except HttpProblemError as error:
            self.problem = error

    def redirect_with_notice(self, notice: str, url: str, *, created_id: str | None = None) -> Response:
        """Redirect to `url`. A signed cookie passes `notice` and `created_id` to the next page."""
        response = RedirectResponse(url, 303)
        cookie = self.runtime.keys.sign(self._notice_purpose, *Notice(notice, created_id))
        sessions.set_cookie(self.runtime, response, _NOTICE_COOKIE, cookie, 30)
        return response

    @property
    def _notice_purpose(self) -> str:
        return f"notice:{self.session.token_hash.hex()}"

    def get_notice(self) -> Notice:
        # A background refresh in another tab must not consume the notice.
        if "x-live-refresh" in self.request.headers:
            return Notice()
        cookie = self.request.cookies.get(_NOTICE_COOKIE, "")
        return Notice(*self.runtime.keys.unsign(self._notice_purpose, cookie) or ())

    async def render_page(self, template: str, /, **context: Any) -> Response:
        runtime, request, notice = self.runtime, self.request, self.get_notice()
        origin: _ConsoleRequest = request.scope.get(_FAILED_REQUEST, self)
        problem = origin.problem
        common = {
            "section": (request.url.path.split("/")[2:3] or ["overview"])[0],
            "tenant": {"id": self.session.active_tenant, "name": self.tenant_name},
            "is_admin": self.is_admin,
            "is_tenant_admin": self.credential.is_tenant_admin,
            "member": self.credential.member,
            "scopes": dict.fromkeys(self.scopes, True),
            "access": self.format_access(),
            "development": runtime.settings.development,
            "has_clock": self.is_admin and not get_clock_disabled_reason(runtime),
            "clock_is_set": abs(runtime.clock.offset.total_seconds()) > 5,
            "now": runtime.clock.now().isoformat(),
            "zone": await self.get_time_zone(),
            "public_url": runtime.settings.public_url,
            "csrf": self.csrf_token,
            "submit_id": secrets.token_hex(12),
            "page_url": self.page_url,
            "query": dict(request.query_params),
            "posted": dict(origin.form) if problem and origin.form else None,
            "problem": problem and problem.to_problem().model_dump(),
            "notice": notice.text,
        }
        response = html.render_page(
            f"console/{template}", common | context, problem.status_code if problem else 200
        )
        if any(notice):
            sessions.set_cookie(runtime, response, _NOTICE_COOKIE, "", 0)
        return response

    def format_access(self) -> str:
        """Return a value that changes whenever the controls that this session may use change."""
        return " ".join([*sorted(self.scopes), *["admin"] * self.credential.is_tenant_admin])

    async def render_error(self, error: HttpProblemError) -> Response:
        """Render the page that a failed form was on, with `error` and the posted values, or an error page."""
        self.problem = error
        if is_console_url(self.form.get_text("_page")):
            response = await render_other_page(self.request, self.page_url, {_FAILED_REQUEST: self})
            if response and response.status_code == error.status_code:
                return response
        return await self.render_page("error.html")

    async def finish_request(self, response: Response) -> None:
        if self._submission:
            # If this fails, the submission stays claimed, so a duplicate is still rejected.
            with suppress(Exception):
                await self._submission.record_response(response)

    async def check_csrf_token(self) -> None:
        if hmac.compare_digest(self.form.get_text("csrf").encode(), self.csrf_token.encode()):
            return
        self.problem = HttpProblemError(
            403, "this form is from another session or tenant, so it was not sent"
        )
        raise RedirectError(
            await self.render_page("stale_form.html", form_tenant=self.form.get_text("_tenant"))
        )

    async def claim_submission(self) -> None:
        """Claim a form that has `_submit_id`. If it is a duplicate, skip the route and redirect."""
        if not self.form.get_text("_submit_id"):
            return
        fingerprint = self.runtime.vault.hash(
            "form", _get_request_url(self.request), to_json(self.form).decode()
        )
        submission = FormSubmission(self.runtime, fingerprint)
        try:
            await submission.claim(self.session.expires_at)
        except DuplicateSubmissionError as duplicate:
            notice = "That form was already submitted, so it was not sent again."
            response = duplicate.first_response or self.redirect_with_notice(notice, self.page_url)
            raise RedirectError(response) from None
        self._submission = submission


def _get_request_url(request: Request) -> str:
    return f"{request.scope['raw_path'].decode()}?{request.scope['query_string'].decode()}".removesuffix("?")


def _get_page_url(request: Request, form: PostedForm) -> str:
    """Return the URL of the requested page or, for a POST request, of the page that `form` was on."""
    url = form.get_text("_page") if request.method == "POST" else _get_request_url(request)
    return url if is_console_url(url) else "/console"


async def _load_console_request(caller: AnonymousCaller, request: Request) -> _ConsoleRequest:
    """Authenticate the session and, for a POST request, check the CSRF token and reject a duplicate.

    If the request has no valid session, redirect to the sign-in page.
    """
    runtime, form = caller.runtime, await PostedForm.from_request(request)
    if not (found := await sessions.find_session(runtime, request)):
        url = html.build_url("sign-in", next=_get_page_url(request, form), tenant=form.get_text("_tenant"))
        raise RedirectError(RedirectResponse(url, 303))
    session, credential = found
    tenant = await runtime.db.fetchrow(_SELECT_TENANT, session.active_tenant)
    name = tenant["name"] if tenant and not tenant["deleted"] else session.key_tenant or None
    console = _ConsoleRequest(runtime, request, session, credential, name, form)
    request.scope[PAGE_CONTEXT] = console
    if request.method == "POST":
        await console.check_csrf_token()
        await console.claim_submission()
    return console


ConsoleRequest = Annotated[_ConsoleRequest, Depends(_load_console_request)]
