"""A console page that demonstrates the inbox widget."""

from fastapi import Response

from tocsin_admin.console.request_context import ConsoleRequest
from tocsin_admin.web.html import build_url
from tocsin_admin.web.routing import create_page_router
from tocsin_events import ids

router = create_page_router("/console")


@router.get("/inbox")
async def render_inbox_demo(console: ConsoleRequest) -> Response:
    token = None
    if token_request := console.get_query_params("recipient"):
        with console.capture_errors():
            token = (await console.api.request("POST", "/tokens", token_request))["token"]
    return await console.render_page("inbox.html", token=token)


@router.post("/inbox")
async def send_test_notification(console: ConsoleRequest, recipient: str) -> Response:
    notification = {
        "key": "inbox-example",
        "to": [{"id": recipient}],
        "channels": ["in_app"],
        "content": console.form.get_filled_fields("subject", "text"),
        "idempotency_key": ids.generate_id(),
    }
    with console.capture_errors():
        await console.api.request("POST", "/send", notification)
        return console.redirect_with_notice(
            "The notification was accepted.", build_url("inbox", recipient=recipient)
        )
    return await render_inbox_demo(console)
