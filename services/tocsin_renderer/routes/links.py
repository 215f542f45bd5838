"""The route that redirects a tracked link and reports the click."""

from fastapi import BackgroundTasks, Request, Response
from fastapi.responses import RedirectResponse

from tocsin_events.engagement import MessageEngaged
from tocsin_renderer.links.tokens import LINK_PATH, LinkCipher, TrackedLink
from tocsin_runtime.errors import format_error, is_transient_error
from tocsin_runtime.http.auth import AnonymousCaller
from tocsin_runtime.http.routing import create_service_router
from tocsin_runtime.runtime import Runtime

router = create_service_router("renderer", "Links", prefix=LINK_PATH)

_REDIRECT_HEADERS = {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer", "X-Robots-Tag": "noindex"}


async def _report_click(runtime: Runtime, link: TrackedLink) -> None:
    try:
        async with runtime.transaction() as tx:
            tx.emit(
                MessageEngaged(tenant=link.tenant, message_id=link.message_id, action="clicked", at=tx.now)
            )
    except Exception as error:
        if not is_transient_error(error):
            raise
        runtime.log.warning("click.dropped", message_id=link.message_id, error=format_error(error))


@router.head("/{token}", include_in_schema=False)
@router.get("/{token}", status_code=302, response_class=RedirectResponse)
async def follow_link(
    caller: AnonymousCaller, token: str, request: Request, tasks: BackgroundTasks
) -> Response:
    """Redirect to the target of a tracked link, and record the click."""
    link = caller.runtime.get_component(LinkCipher).parse_token(token)
    if link is None:
        # Without a token, that page says in the browser's language that the link is incomplete.
        return RedirectResponse(f"{caller.runtime.settings.public_url}/preferences", 302, _REDIRECT_HEADERS)
    # Link scanners send HEAD requests, and browsers send `Sec-Purpose` when they prefetch a page.
    if request.method == "GET" and "sec-purpose" not in request.headers:
        # The click is reported after the response, so that links work during a database outage.
        tasks.add_task(_report_click, caller.runtime, link)
    return RedirectResponse(link.url, 302, _REDIRECT_HEADERS)
