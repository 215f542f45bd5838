/** Execution of API calls: authorization, timeouts, retries and pagination. */

import { setTimeout as sleep } from "node:timers/promises";
import { TocsinError, UnreachableError } from "../errors.ts";
import { computeBackoff, encodeQuery, isTransientStatus, parseResponse } from "../http.ts";
import type { Credentials } from "./credentials.ts";

const MAX_RETRY_DELAY_MS = 10_000;
const PAGE_SIZE = 200;

export interface RequestOptions {
  /** Aborts the call, including its retries. */
  signal?: AbortSignal;
  /** Additional headers, such as `traceparent`. */
  headers?: Record<string, string>;
  /** Write only if the resource still has this ETag. */
  ifMatch?: string | undefined;
  /** Write only if the resource does not exist. */
  ifNoneMatch?: "*";
  /** Called with the response's ETag, if it has one. */
  onEtag?: (etag: string) => void;
}

export interface ApiCall {
  method: string;
  path: string;
  query?: object;
  body?: unknown;
  contentType?: string;
  needsAdminKey?: boolean;
  /** Whether sending this POST twice has the same effect as sending it once. */
  isIdempotent?: boolean;
  /** Whether `body` takes an `idempotency_key`. One is generated if it has none. */
  usesIdempotencyKey?: boolean;
  /** Whether the response is text, such as CSV, instead of JSON. */
  returnsText?: boolean;
}

interface IdempotentBody {
  idempotency_key?: string | null;
}

/** All attempts of a call send the same key, so a retry cannot create a duplicate. */
export function addIdempotencyKey(body: IdempotentBody | null | undefined): { idempotency_key: string } {
  return { ...body, idempotency_key: body?.idempotency_key ?? crypto.randomUUID() };
}

interface Page {
  items: unknown[];
  next?: string | null;
}

/** Iterating yields the items of all pages, and fetches each page on demand. */
export interface PagedList<Result extends Page> extends AsyncIterable<Result["items"][number]> {
  /** Fetch only the page that the query's `cursor` and `limit` select. */
  fetchPage(): Promise<Result>;
}

type AttemptOutcome = { response: Response; body: string } | { error: Error };

function isConnectError(error: unknown): boolean {
  if (error instanceof AggregateError) return error.errors.every(isConnectError); // One for each address.
  const { syscall, code } = (error ?? {}) as NodeJS.ErrnoException;
  return syscall === "connect" || syscall === "getaddrinfo" || code === "UND_ERR_CONNECT_TIMEOUT";
}

function classifyOutcome(outcome: AttemptOutcome) {
  if ("error" in outcome) {
    return { isTransient: true, mayHaveArrived: !isConnectError(outcome.error.cause), retryAfterMs: 0 };
  }
  const { status, headers } = outcome.response;
  const retryAfterMs = Number(headers.get("Retry-After")) * 1000 || 0;
  return { isTransient: isTransientStatus(status), mayHaveArrived: status !== 429, retryAfterMs };
}

/** Return whether sending `call` twice has the same result as sending it once. */
function isRepeatable(call: ApiCall, options: RequestOptions): boolean {
  // The repetition would get a 412 for the resource that the first request created or deleted.
  if (options.ifNoneMatch || (call.method === "DELETE" && options.ifMatch !== undefined)) return false;
  return call.isIdempotent || call.usesIdempotencyKey || call.method !== "POST";
}

/** A JSON replacer. JSON.stringify would write null for NaN or an invalid date, and {} for a Map or a Set. */
function rejectLossyValue(this: Record<string, unknown>, key: string, value: unknown): unknown {
  const original = this[key]; // For a date, `value` is the result of toJSON.
  if (
    (original instanceof Date && value === null) ||
    (typeof value === "number" && !Number.isFinite(value)) ||
    value instanceof Map ||
    value instanceof Set
  ) {
    throw new TypeError(`the value of "${key}" is ${original}, which JSON cannot represent`);
  }
  return value;
}

export class Transport {
  readonly #credentials: Credentials;
  readonly #timeoutMs: number;
  readonly #retries: number;

  constructor(credentials: Credentials, timeoutMs: number, retries: number) {
    this.#credentials = credentials;
    this.#timeoutMs = timeoutMs;
    this.#retries = retries;
  }

  /** `buildCall` is a function so that an invalid argument rejects the promise instead of throwing. */
  async send<Result>(buildCall: () => ApiCall, options: RequestOptions = {}): Promise<Result> {
    const call = buildCall();
    const keyedBody = call.usesIdempotencyKey ? addIdempotencyKey(call.body as IdempotentBody) : undefined;
    try {
      return await this.#sendWithRetries({ ...call, body: keyedBody ?? call.body }, options);
    } catch (error) {
      options.signal?.throwIfAborted();
      if (error instanceof TocsinError) error.idempotencyKey = keyedBody?.idempotency_key;
      throw error;
    }
  }

  paginate<Result extends Page>(buildCall: () => ApiCall, options?: RequestOptions): PagedList<Result> {
    const fetchPage = (position?: { cursor: string }) =>
      this.send<Result>(() => {
        const call = buildCall();
        return { ...call, query: { limit: PAGE_SIZE, ...call.query, ...position } };
      }, options);
    return {
      fetchPage: () => fetchPage(),
      async *[Symbol.asyncIterator]() {
        let page = await fetchPage();
        yield* page.items;
        while (page.next) {
          page = await fetchPage({ cursor: page.next });
          yield* page.items;
        }
      },
    };
  }

  async #sendWithRetries<Result>(call: ApiCall, options: RequestOptions): Promise<Result> {
    const { url, apiKey, adminKey } = this.#credentials;
    const headers = new Headers(options.headers);
    headers.set("Authorization", `Bearer ${(call.needsAdminKey && adminKey) || apiKey || adminKey}`);
    if (options.ifMatch !== undefined) headers.set("If-Match", options.ifMatch);
    if (options.ifNoneMatch) headers.set("If-None-Match", options.ifNoneMatch);
    if (call.body !== undefined) headers.set("Content-Type", call.contentType ?? "application/json");
    const body = JSON.stringify(call.body, rejectLossyValue);
    // Following a redirect would turn a POST into a GET.
    const request = { method: call.method, headers, body, redirect: "manual" as const };
    const isIdempotent = isRepeatable(call, options);
    let mayBeProcessed = false;
    for (let retryIndex = 0; ; retryIndex++) {
      const outcome = await this.#attempt(url + call.path + encodeQuery(call.query), request, options.signal);
      const { isTransient, mayHaveArrived, retryAfterMs } = classifyOutcome(outcome);
      if (isTransient && retryIndex < this.#retries && (isIdempotent || !mayHaveArrived)) {
        mayBeProcessed ||= mayHaveArrived;
        const delay = Math.max(computeBackoff(retryIndex, MAX_RETRY_DELAY_MS), retryAfterMs);
        await sleep(Math.min(delay, MAX_RETRY_DELAY_MS), undefined, { signal: options.signal });
      } else if ("error" in outcome) {
        const cause = outcome.error.cause instanceof Error ? outcome.error.cause : outcome.error;
        throw new UnreachableError(`no response from ${url}: ${cause.message || cause.name}`, { cause });
      } else if (call.method === "DELETE" && !body && outcome.response.status === 404 && mayBeProcessed) {
        return undefined as Result; // An earlier attempt deleted the resource.
      } else {
        const etag = outcome.response.headers.get("ETag");
        if (etag) options.onEtag?.(etag);
        if (call.returnsText && outcome.response.ok) return outcome.body as Result;
        return parseResponse(outcome.response, outcome.body);
      }
    }
  }

  async #attempt(url: string, request: RequestInit, abortSignal?: AbortSignal): Promise<AttemptOutcome> {
    const signal = AbortSignal.any([
      AbortSignal.timeout(this.#timeoutMs),
      ...(abortSignal ? [abortSignal] : []),
    ]);
    try {
      const response = await fetch(url, { ...request, signal });
      return { response, body: await response.text() };
    } catch (error) {
      abortSignal?.throwIfAborted();
      return { error: error as Error };
    }
  }
}
