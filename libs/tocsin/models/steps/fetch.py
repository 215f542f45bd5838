"""The fetch step, which sends an HTTP request to a tenant's URL and adds the response to the run."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import Field

from tocsin.models.base import Json, Model
from tocsin.models.steps.base import BaseStep, StepContext, StepEffect, UseStorage

_PLACEHOLDER = re.compile(r"\{\{(.*?)\}\}")
_LITERAL_HOST = re.compile(r"https?://[^/?#{}\s]+(?:[/?]|$)")

Identifier = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", max_length=100)]


class Fetch(Model):
    url: str = Field(max_length=2000, pattern=r"^https?://", description="May contain {{ expressions }}.")
    as_: Annotated[
        Identifier, Field(alias="as", description="A key in `data`; or `recipient`, for addresses.")
    ]
    method: Literal["POST", "GET"] = Field(
        default="POST", description="The body of a POST contains the run's ids and data."
    )

    def build_url(self, evaluate: Callable[[str], Any]) -> str:
        """Replace each placeholder in `url` with its percent-encoded value.

        Raise ValueError for a value that would change the structure of the path, such as `..`.
        """

        def encode_placeholder(match: re.Match[str]) -> str:
            expression = match[1].strip()
            value = evaluate(expression)
            if not isinstance(value, str | int | float) or value in ("", ".", ".."):
                raise ValueError(f"the value of `{expression}` cannot be used in a URL")
            return quote(str(value), safe="")

        return _PLACEHOLDER.sub(encode_placeholder, self.url)


class FetchStep(BaseStep):
    type_name = "fetch"
    icon = "fetch"

    fetch: Fetch

    def list_errors(self) -> Iterable[tuple[str, str]]:
        if not _LITERAL_HOST.match(self.fetch.url):
            yield "fetch.url", "the host must be literal; expressions are allowed in the path and the query"

    def list_expressions(self) -> Iterable[tuple[str, str | None]]:
        return [("fetch.url", expression.strip()) for expression in _PLACEHOLDER.findall(self.fetch.url)]

    def compute_effect(self, context: StepContext) -> StepEffect:
        return UseStorage()

    def describe(self) -> str:
        return f"Fetch {self.fetch.as_}"

    def get_details(self) -> Json:
        return self.fetch.model_dump(include={"url", "method"})
