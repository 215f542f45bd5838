import { NotFoundError } from "../errors.ts";
import type { InboxCounts, InboxItem, InboxPage } from "../generated/models.ts";
import { encodePath } from "../http.ts";
import type { RecipientClient } from "./client.ts";
import { SharedStream, type StreamUpdate } from "./shared-stream.ts";
import { isTransientError, Store, type StoreState } from "./store.ts";

const PAGE_SIZE = 20;
/** Up to this length, new items extend the list instead of displacing the oldest. */
const MAX_EXTENDED_LENGTH = 100;
const MAX_LIMIT = 1000;

export interface InboxFilter {
  /** Lists only this category's items. The counts still cover the entire inbox. */
  category?: string | undefined;
  /** Lists only unread items. */
  unread?: boolean | undefined;
}

export interface InboxState extends StoreState, Readonly<InboxCounts> {
  /** Newest first. */
  readonly items: readonly InboxItem[];
  readonly hasMore: boolean;
  /** `stopped` after an error that a retry cannot fix, such as an expired token. It is in `loadError`. */
  readonly connection: "connecting" | "connected" | "reconnecting" | "stopped";
}

/** Return a key for `item` that stays the same when a grouped message replaces it. */
export function getItemKey(item: InboxItem): string {
  return item.group_id ?? item.id;
}

/** A live inbox. Each action resolves to whether it succeeded, and reports its error in `actionError`. */
export class InboxStore extends Store<InboxState> {
  readonly #filter: InboxFilter;
  readonly #itemListeners = new Set<(item: InboxItem) => void>();
  #stream: SharedStream | undefined;
  #streamKey: string | undefined;
  #cursor: string | null | undefined;
  /** The event id at which the list was loaded. */
  #loadedEventId: string | undefined;
  /** The event id up to which items have been reported. The stream resumes after it. */
  #itemPosition = 0;

  constructor(client: RecipientClient, filter: InboxFilter = {}) {
    super(client, {
      status: "loading",
      connection: "connecting",
      loadError: null,
      actionError: null,
      items: [],
      hasMore: false,
      unread: 0,
      unseen: 0,
    });
    this.#filter = { category: filter.category || undefined, unread: filter.unread };
  }

  /** Call `listener` when an item arrives or is replaced, while the store has a subscriber. */
  readonly onItem = (listener: (item: InboxItem) => void): (() => void) => {
    this.#itemListeners.add(listener);
    return () => void this.#itemListeners.delete(listener);
  };

  readonly markRead = (id: string) => this.#change("POST", () => encodePath`/${id}/read`);
  readonly markUnread = (id: string) => this.#change("POST", () => encodePath`/${id}/unread`);
  readonly deleteItem = (id: string) => this.#change("DELETE", () => encodePath`/${id}`);
  readonly markAllRead = () => this.#change("POST", () => "/read-all", this.#filter.category);
  readonly markAllSeen = () => this.#change("POST", () => "/seen-all", this.#filter.category);

  /** Append the next page of older items. */
  readonly loadMore = (): Promise<boolean> =>
    this.runAction(() =>
      this.enqueue(async () => {
        if (!this.#cursor) return;
        const page = await this.#fetchPage(PAGE_SIZE, this.#cursor);
        this.#cursor = page.next;
        this.update({ items: [...this.getState().items, ...page.items], hasMore: !!page.next });
      }),
    );

  protected async load(signal: AbortSignal): Promise<void> {
    const page = await this.#fetchDisplayedItems().catch((error) => {
      if (!signal.aborted && !isTransientError(error)) this.#stopStream(error);
      throw error;
    });
    if (signal.aborted) return;
    this.#cursor = page.next;
    this.#loadedEventId = page.last_event_id;
    const isStreaming = !!this.#stream;
    if (!isStreaming) this.#startStream(page, signal);
    const { items, unread, unseen } = page;
    const connection = isStreaming ? this.getState().connection : "connecting";
    this.update({
      status: "ready",
      loadError: null,
      connection,
      items,
      unread,
      unseen,
      hasMore: !!page.next,
    });
  }

  get #path(): string {
    return encodePath`/v1/inbox/${this.client.recipient}`;
  }

  async #fetchPage(limit: number, cursor?: string): Promise<InboxPage> {
    const query = { ...this.#filter, workspace: this.client.workspace, limit, cursor };
    return this.client.request("GET", this.#path, { query });
  }

  /** Fetch as many items as are displayed, and then those that new items have displaced. */
  async #fetchDisplayedItems(): Promise<InboxPage> {
    const { items } = this.getState();
    const page = await this.#fetchPage(Math.min(Math.max(PAGE_SIZE, items.length), MAX_LIMIT));
    const lastIndex = items.findIndex((item) => item.id === page.items.at(-1)?.id);
    const displacedCount = lastIndex < 0 ? 0 : items.length - 1 - lastIndex;
    const limit = Math.min(displacedCount, MAX_EXTENDED_LENGTH - page.items.length);
    if (!page.next || limit <= 0) return page;
    const rest = await this.#fetchPage(limit, page.next);
    return { ...page, items: [...page.items, ...rest.items], next: rest.next };
  }

  #change(method: string, buildSubpath: () => string, category?: string): Promise<boolean> {
    return this.runAction(async () => {
      // keepalive prevents navigation to an item's link from aborting the request that marks it as read.
      const options = { query: { workspace: this.client.workspace, category }, keepalive: true };
      try {
        await this.client.request(method, this.#path + buildSubpath(), options);
      } catch (error) {
        // An item that was deleted elsewhere is not an error: the refresh removes it.
        if (!(error instanceof NotFoundError)) throw error;
      } finally {
        await this.refresh();
      }
    });
  }

  #startStream(page: InboxPage, signal: AbortSignal): void {
    // After a token change, resume the same stream, so that items which arrived meanwhile are reported.
    if (page.stream_key !== this.#streamKey) this.#itemPosition = Number(page.last_event_id);
    this.#streamKey = page.stream_key;
    this.#stream = new SharedStream({
      name: `${this.client.url} ${page.stream_key}`,
      connect: (signal) => {
        const headers = { "Last-Event-ID": String(this.#itemPosition) };
        const query = { workspace: this.client.workspace };
        return this.client.fetch("GET", `${this.#path}/stream`, { query, headers, signal });
      },
      onUpdate: (update) => this.#handleUpdate(update),
      onError: (error) => this.#stopStream(error),
    });
    signal.onabort = () => this.#closeStream();
  }

  #closeStream(): void {
    this.#stream?.close();
    this.#stream = undefined;
  }

  #stopStream(error: Error): void {
    this.#closeStream();
    this.update({ connection: "stopped", status: "failed", loadError: error });
  }

  #handleUpdate({ isConnected, event }: StreamUpdate): void {
    const connection = isConnected ? "connected" : "reconnecting";
    if (connection !== this.getState().connection) this.update({ connection });
    if (!event?.data) return;
    if (event.event === "item" && Number(event.id) > this.#itemPosition) {
      this.#itemPosition = Number(event.id);
      this.#reportItem(JSON.parse(event.data));
    } else if (event.event === "counts" && event.id !== this.#loadedEventId) {
      this.#loadedEventId = undefined; // The id can recur: it is 0 whenever the inbox is empty.
      // A hidden tab loads its list when it becomes visible.
      if (document.hidden) this.update(JSON.parse(event.data));
      else this.refresh();
    }
  }

  #reportItem(item: InboxItem): void {
    if (this.#filter.category && this.#filter.category !== item.category) return;
    // In a microtask, a listener's error cannot interrupt the stream.
    for (const listener of this.#itemListeners) queueMicrotask(() => listener(item));
  }
}
