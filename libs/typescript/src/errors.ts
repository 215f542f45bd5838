import type { Problem } from "./generated/models.ts";

/** The base class of this package's errors. */
export class TocsinError extends Error {
  override name = "TocsinError";
  /** The call's idempotency key. Pass it to a retry, so that the server processes the call only once. */
  idempotencyKey: string | undefined;
}

/** The URL or the key is missing or malformed. */
export class NotConfiguredError extends TocsinError {
  override name = "NotConfiguredError";
}

/** No attempt received a response. The server may still have processed the request. */
export class UnreachableError extends TocsinError {
  override name = "UnreachableError";
}

/** The response is not a Tocsin API response. */
export class UnexpectedResponseError extends TocsinError {
  override name = "UnexpectedResponseError";
}

/** The server responded with an RFC 9457 problem. */
export class ApiError extends TocsinError {
  override name = "ApiError";
  readonly problem: Problem;
  readonly status: number;
  /** Validation error messages by field path. */
  readonly errors: Record<string, string[]>;

  constructor(problem: Problem) {
    super(problem.detail);
    this.problem = problem;
    this.status = problem.status;
    this.errors = problem.errors;
  }
}

/** 400 or 413: the request is invalid. `errors` lists the invalid fields. */
export class InvalidError extends ApiError {
  override name = "InvalidError";
}

/** 401: the key or token is wrong, revoked or expired. */
export class UnauthorizedError extends ApiError {
  override name = "UnauthorizedError";
}

/** 403: the key lacks a scope, or the page's origin is not allowed. */
export class ForbiddenError extends ApiError {
  override name = "ForbiddenError";
}

/** 404: the resource does not exist. */
export class NotFoundError extends ApiError {
  override name = "NotFoundError";
}

/** 409: the request conflicts with stored state. */
export class ConflictError extends ApiError {
  override name = "ConflictError";
}

/** 412: the resource no longer has the ETag `ifMatch`, or exists despite `ifNoneMatch`. */
export class PreconditionFailedError extends ApiError {
  override name = "PreconditionFailedError";
}

/** Every attempt failed with status 429 or 5xx. */
export class UnavailableError extends ApiError {
  override name = "UnavailableError";
}
