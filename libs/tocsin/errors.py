"""The exceptions that the client raises."""

from tocsin.models.base import Problem


class TocsinError(Exception):
    """The base class of all client exceptions."""


class NotConfigured(TocsinError):
    """The client has no server URL or no API key."""


class Unreachable(TocsinError):
    """No attempt received a response. The server may still have processed the request."""

    def __init__(self, message: str, idempotency_key: str | None = None) -> None:
        super().__init__(message)
        self.idempotency_key = idempotency_key
        """The call's idempotency key. Pass it to a retry, so that the server processes the call only once."""


class UnexpectedAnswer(TocsinError):
    """The response is not a valid Tocsin API response."""


class ApiError(TocsinError):
    """The server responded with an RFC 9457 problem."""

    def __init__(self, problem: Problem, idempotency_key: str | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.status = problem.status
        self.errors = problem.errors
        """Validation error messages by field path."""
        self.idempotency_key = idempotency_key

    def __str__(self) -> str:
        return self.problem.detail


class Invalid(ApiError):
    """400 or 413: the request is invalid. `errors` lists the invalid fields."""


class Unauthorized(ApiError):
    """401: the key is wrong, revoked or expired."""


class Forbidden(ApiError):
    """403: the key lacks a scope."""


class NotFound(ApiError):
    """404: the resource does not exist."""


class Conflict(ApiError):
    """409: the request conflicts with stored state, such as an idempotency key used with another body."""


class PreconditionFailed(ApiError):
    """412: the resource no longer has the ETag `if_match`, or exists despite `if_none_match`."""


class Unavailable(ApiError):
    """Every attempt failed with status 429 or 5xx."""


_ERROR_CLASSES_BY_STATUS: dict[int, type[ApiError]] = {
    400: Invalid,
    401: Unauthorized,
    403: Forbidden,
    404: NotFound,
    409: Conflict,
    412: PreconditionFailed,
    413: Invalid,
    429: Unavailable,
}


def build_api_error(problem: Problem, idempotency_key: str | None = None) -> ApiError:
    error_class = (
        Unavailable if problem.status >= 500 else _ERROR_CLASSES_BY_STATUS.get(problem.status, ApiError)
    )
    return error_class(problem, idempotency_key)
