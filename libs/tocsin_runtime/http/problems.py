"""HTTP error responses in the RFC 9457 problem details format."""

from http import HTTPStatus

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from tocsin.models.base import FieldErrors, Problem
from tocsin_runtime.errors import format_field_errors, group_field_errors, sanitize_text

PROBLEM_MEDIA_TYPE = "application/problem+json"


class HttpProblemError(HTTPException):
    """An error that is returned to the client as a problem details response."""

    def __init__(
        self,
        status: int,
        detail: str,
        errors: FieldErrors | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(status, sanitize_text(detail), headers)
        self.errors = errors or {}

    def to_problem(self) -> Problem:
        title = HTTPStatus(self.status_code).phrase
        return Problem(title=title, status=self.status_code, detail=self.detail, errors=self.errors)


def build_field_error(field: str, message: str, status: int = 400) -> HttpProblemError:
    return build_validation_error({field: [message]}, status)


def build_validation_error(errors: FieldErrors, status: int = 400) -> HttpProblemError:
    return HttpProblemError(status, format_field_errors(errors), errors)


def build_model_error(error: ValidationError) -> HttpProblemError:
    return build_validation_error(group_field_errors(error.errors()))


def build_not_found_error(kind: str, name: str) -> HttpProblemError:
    return HttpProblemError(404, f"there is no {kind} {name!r}")


def build_unavailable_error(detail: str) -> HttpProblemError:
    return HttpProblemError(503, detail, headers={"Retry-After": "2"})


async def build_problem_response(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        # Drop the first element of `loc`, which is only the request part: body, query or path.
        problem_error = build_validation_error(
            group_field_errors({**e, "loc": e["loc"][1:]} for e in error.errors())
        )
    elif isinstance(error, HttpProblemError):
        problem_error = error
    elif isinstance(error, HTTPException):
        problem_error = HttpProblemError(error.status_code, error.detail, headers=dict(error.headers or {}))
    else:
        problem_error = HttpProblemError(500, "internal server error; see Tocsin's log for the cause")
    return Response(
        problem_error.to_problem().model_dump_json(),
        problem_error.status_code,
        problem_error.headers,
        PROBLEM_MEDIA_TYPE,
    )
