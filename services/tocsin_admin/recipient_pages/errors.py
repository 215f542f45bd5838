"""The error page for recipients. It is translated, and omits the details that are meant for operators."""

from fastapi import Request, Response

from tocsin_admin.web import html
from tocsin_admin.web.routing import PageRoute
from tocsin_runtime.http.problems import HttpProblemError
from tocsin_runtime.translations import parse_accept_language, select_translation


class InvalidLinkError(HttpProblemError):
    def __init__(self) -> None:
        super().__init__(404, "the link is incomplete or no longer valid")


def list_browser_locales(request: Request) -> list[str]:
    return parse_accept_language(request.headers.get("accept-language", ""))


class RecipientPageRoute(PageRoute):
    def render_error(self, request: Request, status: int, detail: str) -> Response:
        translation = getattr(request.state, "translation", None)
        context = {
            "translation": translation or select_translation(list_browser_locales(request)),
            "text_key": "error_link" if status < 500 else "error_unavailable",
        }
        return html.render_page("recipient_error.html", context, status)
