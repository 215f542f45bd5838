"""Serves the static files: styles, scripts and the icon."""

from fastapi.responses import FileResponse

from tocsin_admin.web.html import STATIC_DIRECTORY
from tocsin_admin.web.routing import create_page_router
from tocsin_runtime.http.problems import build_not_found_error

router = create_page_router("/console/static")

_FILES = {file.name: file for file in STATIC_DIRECTORY.iterdir()}


@router.get("/{name}")
async def get_asset(name: str, v: str = "") -> FileResponse:
    """Return the static file `name`. It may be cached for a year if the URL has a version `v`.

    Without `v`, it may be cached for 5 minutes. Tenants' pages load the inbox widget without a version.
    """
    if name not in _FILES:
        raise build_not_found_error("file", name)
    cache_control = "public, max-age=31536000, immutable" if v else "public, max-age=300"
    return FileResponse(
        _FILES[name], headers={"Cache-Control": cache_control, "Access-Control-Allow-Origin": "*"}
    )
