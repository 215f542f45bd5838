"""Reading and writing the definitions on the server, for every kind."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from tocsin import Client
from tocsin.client.calls import build_path
from tocsin.definitions import DEFINITION_CLASSES, BaseDefinition
from tocsin.errors import Forbidden, NotFound, TocsinError
from tocsin.models.base import Json

_PAGE_SIZE = 500
_REQUESTS_PER_PAGE = 20
"""About this many requests for one definition cost as much as one request for a full page."""
_KEY_FIELDS = {"workspace": "id", "branding": "workspace"}
_KINDS_WITHOUT_LIST = ("settings", "preferences", "source")
"""The list of sources has those of all tenants, and measures each one's lag."""


def request_definition(
    client: Client, method: str, kind: str, key: str, body: Json | None = None, *, action: str = ""
) -> Any:
    """Send a request to the definition's URL, or to its sub-resource `action`."""
    segments, query = [DEFINITION_CLASSES[kind].collection, key, action], dict[str, Any]()
    if kind == "branding":
        segments, query = ["branding"], {"workspace": key or None}
    elif kind == "preferences" and key:
        segments = ["workspaces", key, "preferences"]
    elif kind == "segment" and method == "GET":
        query = {"size": False}
    try:
        path = build_path(*filter(None, segments))
    except ValueError as error:
        raise TocsinError(str(error)) from None
    try:
        return client.request(method, path, body, query=query, admin=kind == "source")
    except Forbidden as error:
        if kind == "source":
            raise TocsinError("a source needs the admin key; set TOCSIN_ADMIN_KEY") from error
        raise


def parse_saved(kind: str, key: str, fields: Json) -> BaseDefinition:
    return DEFINITION_CLASSES[kind].from_stored(fields | {"key": key})


class SavedDefinitions:
    """A read-through cache of the tenant's own definitions, as the API returns them."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._fetched: defaultdict[str, dict[str, Json | None]] = defaultdict(dict)
        self._complete_kinds: set[str] = set()

    def get(self, kind: str, key: str) -> Json | None:
        """Return the saved definition, or None if there is none or only a built-in one."""
        fetched = self._fetched[kind]
        # The tenant's own branding, whose key is empty, is not in the list.
        if key not in fetched and not (key and kind in self._complete_kinds):
            fetched[key] = None
            with suppress(NotFound):
                fields = request_definition(self.client, "GET", kind, key)
                if fields.get("version") != 0:
                    fetched[key] = fields["data"] if kind == "preferences" else fields
        return fetched.get(key)

    def _iter_pages(self, kind: str) -> Iterator[None]:
        """Cache one page of the definitions of `kind` for each iteration."""
        path = build_path(
            DEFINITION_CLASSES[kind].collection, *(["workspaces"] if kind == "branding" else [])
        )
        cursor = None
        while kind not in self._complete_kinds:
            page = self.client.request("GET", path, query={"limit": _PAGE_SIZE, "cursor": cursor})
            self._fetched[kind] |= {item[_KEY_FIELDS.get(kind, "key")]: item for item in page["items"]}
            if not (cursor := page["next"]):
                self._complete_kinds.add(kind)
            yield

    def prefetch(self, kind: str, keys: Collection[str]) -> None:
        """Read pages of `kind`, for as long as that is cheaper than requesting each of `keys`."""
        if kind not in _KINDS_WITHOUT_LIST:
            for _ in islice(self._iter_pages(kind), len(keys) // _REQUESTS_PER_PAGE):
                pass

    def list_definitions(self, kind: str) -> dict[str, Json]:
        """Return every saved definition of `kind`, except sources, by key."""
        if kind not in _KINDS_WITHOUT_LIST:
            for _ in self._iter_pages(kind):
                pass
        if kind in ("settings", "preferences", "branding"):
            self.get(kind, "")
        for workspace in self.list_definitions("workspace") if kind == "preferences" else ():
            self.get(kind, workspace)
        return {key: fields for key, fields in sorted(self._fetched[kind].items()) if fields}
