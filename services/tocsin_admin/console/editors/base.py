"""The base class of the editors: loading a definition, running a form's commands, saving and deleting."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

from fastapi import APIRouter, Response
from pydantic import TypeAdapter, ValidationError

from tocsin.diff import list_changes
from tocsin.models.base import FieldErrors, Json, Key, Model
from tocsin_admin.api_client import InternalApiClient, build_path
from tocsin_admin.console.editors import form
from tocsin_admin.console.editors.draft import Draft
from tocsin_admin.console.editors.form import FormNode
from tocsin_admin.console.editors.merge import merge_documents
from tocsin_admin.console.editors.schema import FormField, FormSchema, Presentation
from tocsin_admin.console.request_context import ConsoleRequest
from tocsin_admin.web.html import build_url
from tocsin_runtime.errors import group_field_errors
from tocsin_runtime.http.problems import HttpProblemError, build_validation_error

_MAX_SUGGESTIONS = 200
_KEY_SCHEMA = {"type": "string", "description": "Identifies it in the API. It cannot be changed later."}


@dataclass
class Section:
    title: str
    node: FormNode


def build_precondition(etag: str | None) -> dict[str, str]:
    return {"If-Match": etag} if etag else {"If-None-Match": "*"}


class Editor:
    """Handles one request to the editor of the definition `key`, or of a new one if `key` is None."""

    kind: ClassVar[str]
    model: ClassVar[type[Model]]
    response_model: ClassVar[type[Model]]
    presentations: ClassVar[dict[str, Presentation]] = {}
    page_template: ClassVar[str] = "editors/editor.html"
    deletion_warning: ClassVar[str] = ""
    read_params: ClassVar[Json] = {}

    draft: Draft
    schema: FormField

    def __init__(self, console: ConsoleRequest, key: str | None) -> None:
        self.console = console
        self.key = key
        self.collection = f"{self.kind}s"
        self.url = build_url(self.collection, *((key, "edit") if key else ("-", "new")))
        self.zone = "UTC"

    @classmethod
    def add_routes(cls, router: APIRouter) -> None:
        """No key starts with `-`, so the path of a new definition cannot be that of a stored one."""

        @router.api_route("/-/new", methods=["GET", "POST"])
        async def create_definition(console: ConsoleRequest) -> Response:
            return await cls(console, None).handle_request()

        @router.api_route("/{key}/edit", methods=["GET", "POST"])
        async def edit_definition(console: ConsoleRequest, key: Key) -> Response:
            return await cls(console, key).handle_request()

    @classmethod
    def build_document(cls, response: Json) -> Json:
        """Return the definition in the API's `response`, without read-only fields and default values."""
        read_only_names = cls.response_model.model_fields.keys() - cls.model.model_fields.keys()
        document: Json = cls.build_schema({}).remove_defaults(
            {name: value for name, value in response.items() if name not in read_only_names}
        )
        return document

    @classmethod
    def build_schema(cls, replaced_properties: Json, definitions: Json | None = None) -> FormField:
        schema = _get_model_schema(cls.model)
        extended_schema = schema | {
            "properties": {"key": _KEY_SCHEMA} | schema["properties"] | replaced_properties,
            "required": ["key", *schema.get("required", ()), *replaced_properties],
            "$defs": schema.get("$defs", {}) | (definitions or {}),
        }
        return FormSchema(extended_schema, cls.presentations).root

    @classmethod
    async def load_stored(cls, api: InternalApiClient, key: str) -> Draft:
        response = await api.send("GET", build_path(f"{cls.kind}s", key), **cls.read_params)
        document = cls.build_document(body := response.json())
        return Draft(document, deepcopy(document), response.headers["etag"], body.get("version"))

    @classmethod
    async def find_stored(cls, api: InternalApiClient, key: str) -> Draft | None:
        try:
            return await cls.load_stored(api, key)
        except HttpProblemError as error:
            if error.status_code != 404:
                raise
            return None

    async def load_schema(self) -> FormField:
        return self.build_schema({})

    async def build_new_document(self) -> Json:
        document: Json = self.build_schema({}).build_initial_value()
        return document

    async def load_draft(self) -> Draft:
        if self.key:
            return await self.load_stored(self.console.api, self.key)
        query = self.console.get_query_params("key", "copy")
        if "copy" in query:
            document = (await self.load_stored(self.console.api, query["copy"])).document
        else:
            document = await self.build_new_document()
        document = {"key": ""} | document | {"key": query.get("key", "")}
        return Draft(document, deepcopy(document))

    def build_section(self, title: str, *names: str, exclude: tuple[str, ...] = ()) -> Section:
        """Return the top-level fields `names`, or else all that are not in `exclude`."""
        fields, document = self.schema.children, self.draft.document
        excluded_names = (*exclude, "key") if self.key else exclude
        nodes = [
            form.build_node(fields[name], (name,), document.get(name), self.zone)
            for name in names or fields
            if name not in excluded_names
        ]
        return Section(title, FormNode(self.schema, (), document, self.zone, nodes))

    def build_sections(self) -> list[Section]:
        return [self.build_section(self.kind.capitalize())]

    async def build_context(self) -> Json:
        """Return the variables of `page_template` that are particular to this editor."""
        return {}

    async def run_command(self, command: str) -> Response:
        """Respond to a button other than Save and Delete."""
        return await self.render_page(
            focus=form.apply_command(_list_nodes(self.build_sections()), command, self.draft.document)
        )

    def prepare_errors(self, errors: FieldErrors) -> FieldErrors:
        """Return the API's `errors` by the paths of this editor's inputs."""
        return errors

    def get_saved_url(self, key: str) -> str:
        return build_url(self.collection)

    def describe_save(self, saved: Json) -> str:
        return f"The {self.kind} {saved['key']} is saved."

    async def handle_request(self) -> Response:
        console = self.console
        self.zone = await console.get_time_zone()
        if console.request.method == "GET":
            self.draft = await self.load_draft()
            self.schema = await self.load_schema()
            return await self.render_page()
        self.draft = Draft.decrypt(console.runtime.vault, self._draft_scope, console.form.get_text("draft"))
        self.schema = await self.load_schema()
        form.read_inputs(_list_nodes(self.build_sections()), console.form, self.draft.document)
        command = console.form.get_text("command")
        try:
            if command == "save":
                return await self._save()
            if command == "delete" and self.key:
                return await self._delete(self.key)
            return await self.run_command(command)
        except HttpProblemError as error:
            if error.status_code != 412:
                return await self.render_page(error)
        if not self.key:
            return await self.render_page(
                build_validation_error({"key": [f"a {self.kind} with this key already exists"]}, 409)
            )
        await self._merge_stored_change(self.key)
        return await self.render_page(status=409, focus="conflict")

    @property
    def _draft_scope(self) -> str:
        return f"{self.console.tenant}{self.url}"

    @property
    def _conditional_api(self) -> InternalApiClient:
        return self.console.api.with_headers(build_precondition(self.draft.etag))

    async def _save(self) -> Response:
        body = dict(self.draft.document)
        key = self.key or body.pop("key")
        errors = form.find_invalid_json(body)
        try:
            TypeAdapter(Key).validate_python(key)
        except ValidationError as error:
            errors = group_field_errors({**detail, "loc": ("key",)} for detail in error.errors()) | errors
        if errors:
            raise build_validation_error(errors)
        saved = await self._conditional_api.request("PUT", build_path(self.collection, key), body)
        return self._redirect(self.describe_save(saved), self.get_saved_url(key))

    async def _delete(self, key: str) -> Response:
        await self._conditional_api.request("DELETE", build_path(self.collection, key))
        return self._redirect(f"The {self.kind} {key} is deleted.", build_url(self.collection))

    def _redirect(self, notice: str, url: str) -> Response:
        response = self.console.redirect_with_notice(notice, url)
        if "tocsin-editor" in self.console.request.headers:
            response.status_code = 204  # `fetch` would follow a redirect, and consume the notice.
        return response

    async def _merge_stored_change(self, key: str) -> None:
        """Apply another user's change to the draft, so that the next save keeps the changes of both."""
        draft = self.draft
        if not (stored := await self.find_stored(self.console.api, key)):
            draft.base, draft.etag, draft.conflict = {}, None, {"is_deleted": True}
            return
        draft.document, paths = merge_documents(draft.base, draft.document, stored.base)
        changes = [change.model_dump() for change in list_changes(draft.base, stored.base)]
        draft.conflict = {"changes": changes, "paths": paths}
        draft.base, draft.etag, draft.version = stored.base, stored.etag, stored.version

    async def _load_suggestions(self) -> dict[str, list[str]]:
        if self.console.form.get_text("command") == "preview":
            return {}
        collections = {presentation.suggestions for presentation in self.presentations.values()} - {""}
        pages = {name: await self.console.api.get(f"/{name}", limit=_MAX_SUGGESTIONS) for name in collections}
        return {name: [item["key"] for item in page["items"]] for name, page in pages.items()}

    async def render_page(
        self, problem: HttpProblemError | None = None, status: int = 200, focus: str = ""
    ) -> Response:
        errors = self.prepare_errors(problem.errors or {"body": [problem.detail]}) if problem else {}
        sections = self.build_sections()
        context: dict[str, Any] = {
            "editor": self,
            "sections": sections,
            "error_summary": form.attach_errors(_list_nodes(sections), errors),
            "is_rejected": problem and problem.status_code < 500,
            "focus": "error-summary" if errors else focus,
            "can_delete": self.key and self.draft.etag and self.draft.version != 0,  # Version 0 is built in.
            "has_changes": self.draft.document != self.draft.base,
            "encrypted_draft": self.draft.encrypt(self.console.runtime.vault, self._draft_scope),
        }
        try:
            context |= {"suggestions": await self._load_suggestions()}
        except HttpProblemError:
            context |= {"suggestions": {}}  # An unavailable service must not lose the form.
        response = await self.console.render_page(self.page_template, **context | await self.build_context())
        response.status_code = problem.status_code if problem else status
        return response


@cache
def _get_model_schema(model: type[Model]) -> Json:
    return model.model_json_schema()


def _list_nodes(sections: list[Section]) -> list[FormNode]:
    return [node for section in sections for node in section.node.iter_nodes()]
