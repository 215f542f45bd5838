import { NotConfiguredError, UnreachableError } from "../errors.ts";
import { buildApiError, encodeQuery, parseResponse } from "../http.ts";

const TIMEOUT_MS = 30_000;

/** A recipient token, or a function that gets a new one from your server whenever one is needed. */
export type TokenSource = string | (() => string | Promise<string>);

export interface RecipientClientOptions {
  /** Tocsin's URL. */
  url: string;
  recipient: string;
  token: TokenSource;
  /** Limits the inbox to this workspace, and selects the preferences for it. */
  workspace?: string | undefined;
}

interface RequestOptions extends Pick<RequestInit, "signal" | "keepalive"> {
  query?: object;
  body?: unknown;
  headers?: Record<string, string>;
}

/** Requests share one call of the token function, so a call that never settles would block all of them. */
async function callWithTimeout(getToken: () => string | Promise<string>): Promise<string> {
  let timer: ReturnType<typeof setTimeout> | undefined;
  const timeout = new Promise<never>((_, reject) => {
    const message = `the token function did not return within ${TIMEOUT_MS / 1000} seconds`;
    timer = setTimeout(() => reject(new UnreachableError(message)), TIMEOUT_MS);
  });
  try {
    return await Promise.race([getToken(), timeout]);
  } finally {
    clearTimeout(timer);
  }
}

/** Sends one recipient's requests, and refreshes their token. It fires `tokenchange` on `setToken`. */
export class RecipientClient extends EventTarget {
  readonly url: string;
  readonly recipient: string;
  readonly workspace: string | undefined;
  #tokenSource: TokenSource;
  #token: Promise<string> | undefined;

  constructor({ url, recipient, token, workspace }: RecipientClientOptions) {
    super();
    if (typeof url !== "string" || !recipient) throw new NotConfiguredError("url and recipient are required");
    this.url = url.replace(/\/+$/, "");
    this.recipient = recipient;
    this.workspace = workspace || undefined;
    this.#tokenSource = token;
  }

  /** Replace the token. The stores load again, and resume if the previous token had expired. */
  setToken(token: TokenSource): void {
    this.#tokenSource = token;
    this.#token = undefined;
    this.dispatchEvent(new Event("tokenchange"));
  }

  /** Send a request to a route that accepts a recipient token, and return the JSON response. */
  async request<Result>(method: string, path: string, options: RequestOptions = {}): Promise<Result> {
    const response = await this.fetch(method, path, { signal: AbortSignal.timeout(TIMEOUT_MS), ...options });
    return parseResponse(response, await response.text());
  }

  /** Return a successful response with its body unread. After a 401, retry once with a new token. */
  async fetch(method: string, path: string, options: RequestOptions): Promise<Response> {
    const token = this.#getToken();
    let response = await this.#send(await token, method, path, options);
    if (response.status === 401 && (typeof this.#tokenSource === "function" || this.#token !== token)) {
      this.#discardToken(token);
      response = await this.#send(await this.#getToken(), method, path, options);
    }
    // The token may be another user's, from a sign-in in another tab. The next request gets a new one.
    if (response.status === 403) this.#token = undefined;
    if (!response.ok) throw buildApiError(response, await response.text());
    return response;
  }

  #getToken(): Promise<string> {
    if (!this.#token) {
      const token = this.#requestToken();
      token.catch(() => this.#discardToken(token));
      this.#token = token;
    }
    return this.#token;
  }

  /** Concurrent requests fail with the same token. Only the first of them may cause a refresh. */
  #discardToken(token: Promise<string>): void {
    if (this.#token === token) this.#token = undefined;
  }

  async #requestToken(): Promise<string> {
    const source = this.#tokenSource;
    const token = typeof source === "function" ? await callWithTimeout(source) : source;
    if (typeof token === "string" && /^\s*[!-~]+\s*$/.test(token)) return token.trim();
    throw new NotConfiguredError(
      "token must be a recipient token, or a function that returns one as a string",
    );
  }

  async #send(token: string, method: string, path: string, options: RequestOptions): Promise<Response> {
    const { query, body, headers, ...init } = options;
    try {
      return await fetch(this.url + path + encodeQuery(query), {
        ...init,
        method,
        body: JSON.stringify(body),
        cache: "no-store",
        headers: { ...headers, "Content-Type": "application/json", Authorization: `Bearer ${token}` },
      });
    } catch (cause) {
      throw new UnreachableError(`no response from ${this.url}`, { cause });
    }
  }
}
