/** Request encoding and response parsing, for both the server and the browser. */

import * as errors from "./errors.ts";
import type { Problem } from "./generated/models.ts";

const ERROR_CLASSES_BY_STATUS: Record<number, typeof errors.ApiError> = {
  400: errors.InvalidError,
  401: errors.UnauthorizedError,
  403: errors.ForbiddenError,
  404: errors.NotFoundError,
  409: errors.ConflictError,
  412: errors.PreconditionFailedError,
  413: errors.InvalidError,
  429: errors.UnavailableError,
};

/** A template tag that escapes each value as one path segment, so that it cannot address another resource. */
export function encodePath(literals: TemplateStringsArray, ...values: (string | number)[]): string {
  const segments = values.map((value) => {
    if (value == null || /^\.{0,2}$|\//.test(String(value))) {
      throw new TypeError(
        `${JSON.stringify(value)} cannot be an id or a key: it is empty, "." or "..", or contains a slash`,
      );
    }
    return encodeURIComponent(value);
  });
  return String.raw({ raw: literals }, ...segments);
}

/** Return a query string with its "?". Null and undefined are omitted, and an array repeats its name. */
export function encodeQuery(query: object = {}): string {
  const entries = Object.entries(query).flatMap(([name, values]) =>
    [values ?? []].flat().map((value) => [name, value instanceof Date ? value.toISOString() : String(value)]),
  );
  return entries.length ? `?${new URLSearchParams(entries)}` : "";
}

function parseProblem(response: Response, body: string): Problem {
  const { status, statusText: title } = response;
  const defaults = { type: "about:blank", title, status, errors: {} };
  try {
    const problem = JSON.parse(body);
    if (typeof problem.detail === "string") return { ...defaults, ...problem, status };
  } catch {
    // Not a problem document, such as a proxy's HTML error page.
  }
  return { ...defaults, detail: `${new URL(response.url).host} returned ${status} ${title}`.trim() };
}

export function buildApiError(response: Response, body: string): errors.ApiError {
  const errorClass =
    response.status >= 500 ? errors.UnavailableError : ERROR_CLASSES_BY_STATUS[response.status];
  return new (errorClass ?? errors.ApiError)(parseProblem(response, body));
}

/** Return the JSON value of `body`, or throw the error that `response` reports. */
export function parseResponse<Result>(response: Response, body: string): Result {
  if (!response.ok) throw buildApiError(response, body);
  try {
    return response.status === 204 ? (undefined as Result) : JSON.parse(body);
  } catch (cause) {
    const message = `the response from ${new URL(response.url).host} is not JSON; check the URL`;
    throw new errors.UnexpectedResponseError(message, { cause });
  }
}

export function isTransientStatus(status: number): boolean {
  return [408, 429, 500, 502, 503, 504].includes(status);
}

/** Return an exponential backoff with jitter, in milliseconds. `retryIndex` is 0 for the first retry. */
export function computeBackoff(retryIndex: number, maxDelay: number): number {
  return Math.min(maxDelay, 250 * 2 ** retryIndex) * (0.5 + Math.random() / 2);
}
