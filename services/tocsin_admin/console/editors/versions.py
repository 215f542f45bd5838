"""Console pages for the versions of a workflow or template: the list, a diff and a rollback."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from tocsin.models.base import Json, Key
from tocsin.models.versions import MAX_VERSION
from tocsin_admin.api_client import build_path
from tocsin_admin.console.actors import fetch_actor_labels
from tocsin_admin.console.editors.base import Editor, build_precondition
from tocsin_admin.console.request_context import ConsoleRequest
from tocsin_admin.web.html import build_url
from tocsin_runtime.definitions.yaml_format import format_yaml
from tocsin_runtime.http.problems import HttpProblemError

Version = Annotated[int | None, Query(ge=1, le=MAX_VERSION)]


def add_version_routes(router: APIRouter, editor: type[Editor]) -> None:
    collection = f"{editor.kind}s"

    @router.get("/{key}/versions")
    async def render_versions(
        console: ConsoleRequest,
        key: Key,
        version: Version = None,
        compare: Literal["previous", "current"] = "previous",
    ) -> Response:
        api, path = console.api, build_path(collection, key)
        # The ETag is read first, so that a rollback cannot replace a version that this page does not show.
        stored = await editor.find_stored(api, key)
        newest = (await api.get(f"{path}/versions", limit=1))["items"]
        page = await api.get(f"{path}/versions", **console.pagination)
        context: Json = {"key": key, "page": page, "compare": compare, "etag": stored and stored.etag}
        if newest:
            current = newest[0]["version"]
            selected = version or (page["items"] or newest)[0]["version"]
            bounds = {"to": selected} | ({"from": current} if compare == "current" else {})
            body = await api.find(path, version=selected)
            context |= {
                "actor_labels": await fetch_actor_labels(
                    console, (item.get("actor") for item in page["items"])
                ),
                "current": current,
                "selected": selected,
                "diff": await api.get(f"{path}/diff", **bounds),
                "yaml": body and format_yaml({"kind": editor.kind, "key": key} | editor.build_document(body)),
            }
        return await console.render_page("editors/versions.html", **context)

    @router.post("/{key}/versions")
    async def restore_version(console: ConsoleRequest, key: Key, version: Version = None) -> Response:
        api = console.api.with_headers(build_precondition(console.form.get_text("etag")))
        with console.capture_errors():
            try:
                saved = await api.request(
                    "POST", build_path(collection, key, "rollback"), {"version": version}
                )
            except HttpProblemError as error:
                if error.status_code != 412:
                    raise
                raise HttpProblemError(
                    409,
                    f"someone changed this {editor.kind} meanwhile; check the changes below, and try again",
                ) from None
            return console.redirect_with_notice(
                f"The current version, {saved['version']}, has the content of version {version}.",
                build_url(collection, key, "versions"),
            )
        return await render_versions(console, key, version, "current")
