import { RecipientClient, type TokenSource } from "../browser/client.ts";
import { type InboxState, InboxStore } from "../browser/inbox-store.ts";
import { UnauthorizedError } from "../errors.ts";
import { setAttributes } from "./dom.ts";
import { InboxView } from "./inbox-view.ts";
import { INBOX_TEXTS } from "./texts.ts";

const SERVER_URL = (document.currentScript as HTMLScriptElement | null)?.src.match(
  /(.*)\/console\/static\//,
)?.[1];
/** Changing one of these selects another inbox. */
const INBOX_ATTRIBUTES = ["recipient", "workspace", "url", "category"];
const TEXT_KEYS = Object.keys(INBOX_TEXTS.en);

/** `<tocsin-inbox>`: a bell with a live unread count, and a list of items. */
export class TocsinInbox extends HTMLElement {
  static observedAttributes = [
    ...INBOX_ATTRIBUTES,
    "token",
    "lang",
    ...TEXT_KEYS.map((key) => `text-${key}`),
  ];

  declare recipient: string | null;
  declare workspace: string | null;
  declare url: string | null;
  declare category: string | null;

  static {
    for (const name of INBOX_ATTRIBUTES) {
      Object.defineProperty(TocsinInbox.prototype, name, {
        get(this: Element) {
          return this.getAttribute(name);
        },
        set(this: Element, value: string | null) {
          setAttributes(this, { [name]: value ?? undefined });
        },
      });
    }
  }

  readonly #view = new InboxView(this);
  #tokenFunction: TokenSource | undefined;
  #connection: { key: string; token: TokenSource; client: RecipientClient; store: InboxStore } | undefined;
  #removeListeners: (() => void)[] = [];
  #isUpdateQueued = false;

  /** A recipient token, or a function that returns a new one whenever one is needed. */
  get token(): TokenSource | null {
    return this.#tokenFunction ?? this.getAttribute("token");
  }

  set token(token: TokenSource | null) {
    setAttributes(this, { token: typeof token === "string" ? token : undefined });
    this.#tokenFunction = typeof token === "function" ? token : undefined;
    this.#queueUpdate();
  }

  get unread(): number {
    return this.#connection?.store.getState().unread ?? 0;
  }

  connectedCallback(): void {
    // A property that was set before this class was defined hides the accessor.
    for (const name of [...INBOX_ATTRIBUTES, "token"].filter((name) => Object.hasOwn(this, name))) {
      const value = Reflect.get(this, name);
      Reflect.deleteProperty(this, name);
      Reflect.set(this, name, value);
    }
    this.#queueUpdate();
  }

  disconnectedCallback(): void {
    this.#queueUpdate();
  }

  attributeChangedCallback(name: string): void {
    if (name === "token") this.#tokenFunction = undefined;
    this.#queueUpdate();
  }

  /** Wait for the other attributes of the same change, so that a token is not sent for another recipient. */
  #queueUpdate(): void {
    if (this.#isUpdateQueued) return;
    this.#isUpdateQueued = true;
    queueMicrotask(() => {
      this.#isUpdateQueued = false;
      this.#view.setOptions({
        texts: Object.fromEntries(TEXT_KEYS.map((key) => [key, this.getAttribute(`text-${key}`)])),
        onOpen: (item, event) => this.#emitEvent("open", item) || event.preventDefault(),
      });
      this.#updateConnection();
    });
  }

  #updateConnection(): void {
    const { recipient, token } = this;
    const key = JSON.stringify(INBOX_ATTRIBUTES.map((name) => this.getAttribute(name)));
    if (!this.isConnected || !recipient || !token) {
      this.#connection = undefined;
      this.#setStore(undefined);
    } else if (key !== this.#connection?.key) {
      const url = this.url ?? SERVER_URL ?? "";
      const client = new RecipientClient({ url, recipient, token, workspace: this.workspace ?? undefined });
      const store = new InboxStore(client, { category: this.category ?? undefined });
      this.#connection = { key, token, client, store };
      this.#setStore(store);
    } else if (token !== this.#connection.token) {
      this.#connection.token = token;
      this.#connection.client.setToken(token);
    }
  }

  #setStore(store: InboxStore | undefined): void {
    for (const removeListener of this.#removeListeners.splice(0)) removeListener();
    this.#view.setStore(store);
    if (!store) return;
    let previous = store.getState();
    const handleChange = (state: InboxState) => {
      this.#emitChanges(previous, state);
      previous = state;
    };
    this.#removeListeners.push(
      store.subscribe(handleChange),
      store.onItem((item) => this.#emitEvent("item", item)),
    );
  }

  #emitChanges(previous: InboxState, { unread, unseen, status, connection, loadError }: InboxState): void {
    const isLoaded = status === "ready" && previous.status !== "ready";
    if (isLoaded || unread !== previous.unread || unseen !== previous.unseen) {
      this.#emitEvent("counts", { unread, unseen });
    }
    if (connection !== "stopped" || !loadError || loadError === previous.loadError) return;
    if (loadError instanceof UnauthorizedError) this.#emitEvent("expired");
    else console.error(`<tocsin-inbox>: ${loadError.message}`);
  }

  #emitEvent(name: string, detail?: unknown): boolean {
    const options = { detail, bubbles: true, composed: true, cancelable: true };
    return this.dispatchEvent(new CustomEvent(`tocsin-${name}`, options));
  }
}
