"""The pages that emails link to. GET requests change nothing, because link scanners fetch every link."""

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from tocsin.utils.labels import format_label
from tocsin_admin.api_client import build_path
from tocsin_admin.recipient_pages.errors import InvalidLinkError, RecipientPageRoute
from tocsin_admin.recipient_pages.link_context import LinkContext
from tocsin_admin.web.forms import PostedForm
from tocsin_admin.web.routing import create_page_router
from tocsin_runtime.http.problems import HttpProblemError
from tocsin_runtime.security.tokens import EVERY_CATEGORY

router = create_page_router("/preferences", RecipientPageRoute)

_READ_METHODS = ["GET", "HEAD"]


@router.api_route("", methods=_READ_METHODS)
@router.api_route("/", methods=_READ_METHODS)
async def reject_missing_link() -> Response:
    raise InvalidLinkError


@router.api_route("/{token}", methods=_READ_METHODS)
async def render_preferences(context: LinkContext, saved: bool = False) -> Response:
    form_context = await context.form.build_context()
    return context.render_page("preferences.html", {"preference_form": form_context, "saved": saved})


@router.post("/{token}")
async def save_preferences(context: LinkContext, request: Request, token: str) -> Response:
    """Save the form. The secret `token` in the URL also serves as the CSRF token."""
    form, texts = await PostedForm.from_request(request), context.translation.texts
    try:
        await context.form.save(form)
    except HttpProblemError as error:
        if error.status_code >= 500:  # After a timeout, it is unknown whether the change was saved.
            sentences = [texts["error_unavailable"]]
        else:
            reason = error.detail if error.status_code == 409 else texts["error_outdated"]
            sentences = [texts["error_not_saved"], reason]
        values = {"preference_form": await context.form.build_context(form), "errors": sentences}
        return context.render_page("preferences.html", values, error.status_code)
    return RedirectResponse(f"/preferences/{token}?{request.url.include_query_params(saved=1).query}", 303)


@router.api_route("/{token}/unsubscribe", methods=[*_READ_METHODS, "POST"])
async def handle_unsubscribe(context: LinkContext, request: Request, token: str) -> Response:
    link, translation, preferences_url = context.link, context.translation, f"/preferences/{token}"
    if not (link.category or link.marketing):
        return RedirectResponse(preferences_url, 303)
    if is_unsubscribed := request.method == "POST":
        await context.form.api.request("POST", build_path("unsubscribe", token))
    categories = await context.fetch_email_categories()
    stopped = [translation.texts["unsubscribe_marketing"]] if link.marketing else []
    still_sent = []
    for key in link.category.split(",") if link.category else ():
        category = categories.get(key, {"title": format_label(key), "required": False})
        if key == EVERY_CATEGORY:
            stopped.append(translation.texts["unsubscribe_all"])
        elif category["required"]:
            still_sent.append(translation.format_text("unsubscribe_required", topic=category["title"]))
        else:
            stopped.append(translation.format_text("unsubscribe_topic", topic=category["title"]))
    values = {"stopped": stopped, "still_sent": still_sent, "is_unsubscribed": is_unsubscribed}
    return context.render_page("unsubscribe.html", values | {"preferences_url": preferences_url})


@router.api_route("/{token}/{suffix:path}", methods=_READ_METHODS)
async def redirect_truncated_link(context: LinkContext, token: str) -> Response:
    """Handle a link that was cut off after its token."""
    return RedirectResponse(f"/preferences/{token}", 303)
