"""Parses posted HTML forms."""

from typing import Any

from fastapi import Request

from tocsin_runtime.http.problems import build_field_error
from tocsin_runtime.validation.json_input import parse_json


class PostedForm(dict[str, list[str]]):
    @classmethod
    async def from_request(cls, request: Request) -> PostedForm:
        form = cls()
        if request.method == "POST":
            posted = await request.form(max_files=0, max_fields=10_000, max_part_size=4 * 1024 * 1024)
            for name, value in posted.multi_items():
                form.setdefault(name, []).append(str(value).replace("\r\n", "\n"))
        return form

    def get_text(self, name: str) -> str:
        return self.get(name, [""])[0].strip()

    def get_filled_fields(self, *names: str) -> dict[str, Any]:
        return {name: self.get_text(name) for name in names if self.get_text(name)}

    def parse_json(self, name: str) -> Any:
        """Parse the field `name` as JSON. An empty field yields an empty object."""
        try:
            return parse_json((self.get_text(name) or "{}").encode())
        except ValueError as error:
            raise build_field_error(name, str(error)) from None
