import { ApiError, NotConfiguredError, UnexpectedResponseError } from "../errors.ts";
import { computeBackoff, isTransientStatus } from "../http.ts";
import type { RecipientClient } from "./client.ts";

export const MAX_RETRY_DELAY_MS = 30_000;

export interface StoreState {
  /** `failed` if the latest load failed. The state then has the data of the load before it, if any. */
  readonly status: "loading" | "ready" | "failed";
  /** The error of the latest load, if it failed. */
  readonly loadError: Error | null;
  /** The error of the latest action, if it failed. */
  readonly actionError: Error | null;
}

/** Return whether a retry could succeed. An error of the application's token function counts as transient. */
export function isTransientError(error: unknown): boolean {
  if (error instanceof ApiError) return isTransientStatus(error.status);
  return !(error instanceof NotConfiguredError || error instanceof UnexpectedResponseError);
}

/** An immutable state that is loaded from the server while it has subscribers. */
export abstract class Store<State extends StoreState> {
  protected readonly client: RecipientClient;
  #state: State;
  readonly #listeners = new Set<() => void>();
  /** Aborted when the last subscriber leaves, and when the token is replaced. */
  #lifetime: AbortController | undefined;
  #queue: Promise<unknown> = Promise.resolve();
  #queuedRefresh: Promise<void> | undefined;
  #retryTimer: ReturnType<typeof setTimeout> | undefined;
  #failureCount = 0;

  constructor(client: RecipientClient, initialState: State) {
    this.client = client;
    this.#state = initialState;
  }

  /** Fetch the state. Do not store it if `signal` has been aborted. */
  protected abstract load(signal: AbortSignal): Promise<void>;

  /** Return the state. It is a new object after each change. */
  readonly getState = (): State => this.#state;

  /** Call `listener` after each change, until the returned function is called. */
  readonly subscribe = (listener: (state: State) => void): (() => void) => {
    const notify = () => listener(this.#state);
    this.#listeners.add(notify);
    if (this.#listeners.size === 1) this.#start();
    return () => {
      if (this.#listeners.delete(notify) && !this.#listeners.size) this.#stop();
    };
  };

  /** Load the state again. The promise never rejects: a failure is reported in `loadError`. */
  readonly refresh = (): Promise<void> => {
    // Calls made while a load is queued share it, so that a burst of changes costs two requests.
    this.#queuedRefresh ??= this.enqueue(async () => {
      this.#queuedRefresh = undefined;
      await this.#loadOrScheduleRetry();
    });
    return this.#queuedRefresh;
  };

  protected update(changes: Partial<State> | Partial<StoreState>): void {
    this.#state = { ...this.#state, ...changes };
    for (const notify of [...this.#listeners]) {
      try {
        notify();
      } catch (error) {
        reportError(error); // A subscriber's error is not a failure of the request.
      }
    }
  }

  /** Run `task` after the earlier ones, so that an old response cannot overwrite a newer one. */
  protected enqueue<Result>(task: () => Promise<Result>): Promise<Result> {
    const result = this.#queue.then(task);
    this.#queue = result.catch(() => {});
    return result;
  }

  /** Run `action`, and return whether it succeeded. */
  protected async runAction(action: () => Promise<unknown>): Promise<boolean> {
    if (this.#state.actionError) this.update({ actionError: null });
    try {
      await action();
      return true;
    } catch (error) {
      this.update({ actionError: error as Error });
      return false;
    }
  }

  #start(): void {
    this.#lifetime = new AbortController();
    const options = { signal: this.#lifetime.signal };
    const restart = () => {
      this.#stop();
      this.#start();
    };
    this.client.addEventListener("tokenchange", restart, options);
    document.addEventListener("visibilitychange", () => document.hidden || this.refresh(), options);
    this.refresh();
  }

  #stop(): void {
    this.#lifetime?.abort();
    this.#lifetime = undefined;
    clearTimeout(this.#retryTimer);
  }

  async #loadOrScheduleRetry(): Promise<void> {
    const signal = this.#lifetime?.signal;
    if (!signal) return;
    clearTimeout(this.#retryTimer);
    try {
      await this.load(signal);
      this.#failureCount = 0;
    } catch (error) {
      if (signal.aborted) return;
      if (isTransientError(error)) {
        this.#retryTimer = setTimeout(this.refresh, computeBackoff(this.#failureCount++, MAX_RETRY_DELAY_MS));
      }
      this.update({ status: "failed", loadError: error as Error });
    }
  }
}
