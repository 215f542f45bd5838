/**
 * One event stream for all tabs of an origin. Over HTTP/1.1, a browser opens only six connections to a host.
 *
 * The leader tab reads the stream and broadcasts it. Any other tab becomes the leader when the broadcasts stop.
 * Web Locks would not work on an http origin, and a suspended tab would keep its lock.
 */

import { computeBackoff } from "../http.ts";
import { readServerEvents, type ServerEvent } from "./server-events.ts";
import { isTransientError, MAX_RETRY_DELAY_MS } from "./store.ts";

/** The server sends a heartbeat every 15 seconds. */
const IDLE_TIMEOUT_MS = 40_000;
const LEADER_TIMEOUT_MS = IDLE_TIMEOUT_MS + 10_000;
const PING_TIMEOUT_MS = 200;

export interface StreamUpdate {
  isConnected: boolean;
  event?: ServerEvent | undefined;
}

type Message = "ping" | "resign" | (StreamUpdate & { rank: number });

export interface SharedStreamOptions {
  /** Tabs with the same name share a stream. */
  name: string;
  connect(signal: AbortSignal): Promise<Response>;
  onUpdate(update: StreamUpdate): void;
  /** Called when `connect` fails permanently. The stream has then closed itself. */
  onError(error: Error): void;
}

export class SharedStream {
  readonly #options: SharedStreamOptions;
  readonly #lifetime = new AbortController();
  #channel: BroadcastChannel | undefined;
  /** Set while this tab is the leader. */
  #leadership: AbortController | undefined;
  /** The highest rank seen. Of two leaders, the one with the lower rank stops. */
  #rank = 0;
  #latestUpdate: StreamUpdate | undefined;
  /** A follower's election timeout, or the leader's delay before it reconnects. */
  #timer: ReturnType<typeof setTimeout> | undefined;

  constructor(options: SharedStreamOptions) {
    this.#options = options;
    const listenerOptions = { signal: this.#lifetime.signal };
    const join = () => this.#join();
    const leave = () => this.#leave();
    addEventListener("pagehide", leave, listenerOptions);
    addEventListener("pageshow", join, listenerOptions);
    addEventListener("online", () => this.#leadership && this.#becomeLeader(), listenerOptions);
    document.addEventListener("freeze", leave, listenerOptions);
    document.addEventListener("resume", join, listenerOptions);
    document.addEventListener("visibilitychange", () => document.hidden || join(), listenerOptions);
    join();
  }

  close(): void {
    this.#lifetime.abort();
    this.#leave();
  }

  #join(): void {
    this.#channel ??= new BroadcastChannel(`tocsin:${this.#options.name}`);
    this.#channel.onmessage = ({ data }) => this.#handleMessage(data);
    if (this.#leadership) return;
    this.#broadcast("ping");
    this.#follow(PING_TIMEOUT_MS);
  }

  #leave(): void {
    if (this.#leadership) this.#broadcast("resign");
    this.#stopLeading();
    this.#channel?.close();
    this.#channel = undefined;
  }

  #broadcast(message: Message): void {
    this.#channel?.postMessage(message);
  }

  #handleMessage(message: Message): void {
    if (message === "ping") {
      if (this.#leadership) this.#announceLeadership();
    } else if (message === "resign") {
      if (!this.#leadership) this.#follow(0);
    } else if (this.#leadership && message.rank < this.#rank) {
      this.#announceLeadership();
    } else {
      this.#rank = Math.max(this.#rank, message.rank);
      this.#follow(LEADER_TIMEOUT_MS);
      this.#options.onUpdate(message);
    }
  }

  #stopLeading(): void {
    clearTimeout(this.#timer);
    this.#leadership?.abort();
    this.#leadership = undefined;
  }

  /** The jitter makes it likely that only one follower becomes the leader. */
  #follow(timeoutMs: number): void {
    this.#stopLeading();
    this.#timer = setTimeout(() => this.#becomeLeader(), timeoutMs + Math.random() * 100);
  }

  #becomeLeader(): void {
    this.#stopLeading();
    this.#leadership = new AbortController();
    this.#rank += 1 + Math.random();
    this.#latestUpdate = undefined;
    this.#announceLeadership();
    this.#readStream(this.#leadership.signal, 0);
  }

  #announceLeadership(): void {
    this.#broadcast({ isConnected: true, ...this.#latestUpdate, rank: this.#rank });
  }

  #publish(update: StreamUpdate): void {
    // A new follower gets the latest counts, from which it can tell whether it has missed a change.
    const latestCounts = update.event?.event === "counts" ? update.event : this.#latestUpdate?.event;
    this.#latestUpdate = { isConnected: update.isConnected, event: latestCounts };
    this.#broadcast({ ...update, rank: this.#rank });
    this.#options.onUpdate(update);
  }

  async #readStream(leadership: AbortSignal, previousFailureCount: number): Promise<void> {
    let failureCount = previousFailureCount;
    // A connection can be lost without an error, as when the network changes.
    const idle = new AbortController();
    const startIdleTimer = () => setTimeout(() => idle.abort(), IDLE_TIMEOUT_MS);
    let idleTimer = startIdleTimer();
    try {
      const response = await this.#options.connect(AbortSignal.any([leadership, idle.signal]));
      for await (const event of readServerEvents(response)) {
        if (leadership.aborted) return;
        clearTimeout(idleTimer);
        idleTimer = startIdleTimer();
        failureCount = 0;
        this.#publish({ isConnected: true, event });
      }
    } catch (error) {
      if (leadership.aborted) return;
      if (!isTransientError(error)) {
        this.close();
        return this.#options.onError(error as Error);
      }
      this.#publish({ isConnected: false });
    } finally {
      clearTimeout(idleTimer);
    }
    if (leadership.aborted) return;
    const delay = computeBackoff(failureCount + 1, MAX_RETRY_DELAY_MS);
    this.#timer = setTimeout(() => this.#readStream(leadership, failureCount + 1), delay);
  }
}
