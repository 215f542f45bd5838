"""Renders pages. Every value is escaped, and the content security policy allows only same-origin assets."""

from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from fastapi.responses import HTMLResponse
from minijinja import Environment, load_from_path

from tocsin.models.base import CHANNELS, WEEKDAYS
from tocsin.models.channels import ADDRESS_FIELDS, CHANNEL_SPECS
from tocsin_admin.api_client import build_path
from tocsin_admin.web.filters import FILTERS

STATIC_DIRECTORY = Path(__file__).parent / "static"

_PAGE_POLICY = {
    "default-src": "'none'",
    "style-src": "'self'",
    "script-src": "'self'",
    "img-src": "'self'",
    "connect-src": "'self'",
    "frame-src": "'self'",
    "form-action": "'self'",
    "base-uri": "'none'",
    "frame-ancestors": "'none'",
}
# The content security policy for displaying an email. It allows inline styles, blocks scripts, forms and
# network requests, and gives the document an opaque origin.
_EMAIL_POLICY = (
    "sandbox allow-popups allow-popups-to-escape-sandbox; default-src 'none'; style-src 'unsafe-inline'; "
    "img-src data:; form-action 'none'; frame-ancestors 'self'"
)


@cache
def _build_static_url(name: str) -> str:
    version = blake2b((STATIC_DIRECTORY / name).read_bytes(), digest_size=6).hexdigest()
    return f"/console/static/{name}?v={version}"


def build_url(*segments: str, **params: Any) -> str:
    """Return the URL of a console page. Empty `params` are omitted."""
    query = urlencode({name: value for name, value in params.items() if value not in (None, "")})
    return f"/console{build_path(*segments)}{'?' * bool(query)}{query}"


_ENVIRONMENT = Environment(
    loader=load_from_path(Path(__file__).parent / "templates"),
    auto_escape_callback=lambda _: "html",
    undefined_behavior="chainable",
    finalizer=lambda value: "" if value is None else NotImplemented,
    debug=False,
    pycompat=False,
    trim_blocks=True,
    lstrip_blocks=True,
    globals={
        "static": _build_static_url,
        "url": build_url,
        "CHANNELS": CHANNELS,
        "WEEKDAYS": WEEKDAYS,
        "ADDRESSED_CHANNELS": [name for name in CHANNELS if CHANNEL_SPECS[name].needs_address],
        "ID_ADDRESS_FIELDS": [name for name, field in ADDRESS_FIELDS.items() if field.format == "id"],
        "URL_ADDRESS_FIELDS": [
            name for name, field in ADDRESS_FIELDS.items() if field.format in ("url", "id_or_url")
        ],
    },
    filters=FILTERS,
)


def render_page(
    template: str, context: dict[str, Any], status: int = 200, **extra_sources: str
) -> HTMLResponse:
    """Render `template`. `extra_sources` extends the content security policy, as in `img_src="https:"`."""
    rules = (
        f"{name} {sources} {extra_sources.get(name.replace('-', '_'), '')}".strip()
        for name, sources in _PAGE_POLICY.items()
    )
    html = _ENVIRONMENT.render_template(template, **context)
    return HTMLResponse(html, status, {"Content-Security-Policy": "; ".join(rules)})


def render_email(html: str) -> HTMLResponse:
    """Return an email's `html` for display in an iframe. Its links open in a new tab."""
    return HTMLResponse(
        f'<!doctype html><base target="_blank">{html}', headers={"Content-Security-Policy": _EMAIL_POLICY}
    )
