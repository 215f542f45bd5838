"""Reads a filter model from query parameters."""

from inspect import Parameter, Signature
from typing import Annotated, Any

from fastapi import Depends, Query
from pydantic import ValidationError

from tocsin.models.base import Model
from tocsin_runtime.http.problems import build_model_error


def from_query(model: type[Model]) -> Any:
    """Return a dependency that builds `model` from the query string.

    FastAPI supports a query model only on routes without other query parameters, such as `limit`.
    """

    async def parse_query(**values: Any) -> Model:
        try:
            return model(**values)
        except ValidationError as error:
            raise build_model_error(error) from None

    parse_query.__signature__ = Signature(  # type: ignore[attr-defined]
        [
            Parameter(
                name,
                Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[field.annotation, Query(description=field.description)],
            )
            for name, field in model.model_fields.items()
        ]
    )
    return Depends(parse_query)
