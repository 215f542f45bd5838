"""The branding of recipient pages. A workspace inherits unset fields from its parent and from the tenant."""

import base64
from dataclasses import asdict, dataclass
from hashlib import sha256
from typing import Any

from fastapi import Response

from tocsin.utils.colors import compute_relative_luminance
from tocsin_admin.api_client import InternalApiClient, build_path
from tocsin_admin.web import html


def _select_text_color(color: str) -> str:
    """Return black or white, whichever has the higher WCAG contrast ratio against `color`."""
    return "#000" if compute_relative_luminance(color) > 0.179 else "#fff"


@dataclass(frozen=True)
class PageBranding:
    name: str
    logo_url: str | None = None
    brand_color: str | None = None
    footer: str | None = None

    def render_page(self, template: str, context: dict[str, Any], status: int = 200) -> Response:
        css, extra_sources = "", {"img_src": "https:"} if self.logo_url else {}
        if self.brand_color:
            css = f":root{{--fill:{self.brand_color};--on-fill:{_select_text_color(self.brand_color)}}}"
            extra_sources["style_src"] = (
                f"'sha256-{base64.b64encode(sha256(css.encode()).digest()).decode()}'"
            )
        return html.render_page(
            template, context | {"brand": asdict(self) | {"css": css}}, status, **extra_sources
        )


async def load_branding(api: InternalApiClient, tenant_name: str, workspace_id: str | None) -> PageBranding:
    workspace = (await api.find(build_path("workspaces", workspace_id)) if workspace_id else None) or {}
    fields: dict[str, str] = {}
    for source_workspace in [None, *filter(None, [workspace.get("parent"), workspace_id])]:
        saved = await api.get("/branding", workspace=source_workspace)
        fields |= {name: saved[name] for name in ("logo_url", "brand_color", "footer") if saved[name]}
    return PageBranding(workspace.get("name") or tenant_name, **fields)
