/** The bell and its panel. Both `<tocsin-inbox>` and React's `<Inbox>` display this view. */

import { getItemKey, type InboxState, type InboxStore } from "../browser/inbox-store.ts";
import type { InboxItem } from "../generated/models.ts";
import { getDirection, resolveLocale } from "../locale.ts";
import { createButton, createElement, createIcon, setAttributes, setText } from "./dom.ts";
import { formatCount } from "./format.ts";
import { ItemRow } from "./item-row.ts";
import { INBOX_STYLES } from "./styles.ts";
import { INBOX_TEXTS, type InboxTexts } from "./texts.ts";

const VIEWPORT_MARGIN = 8;
const MAX_PANEL_WIDTH = 400;
const MAX_PANEL_HEIGHT = 560;

export interface InboxViewOptions {
  /** Default: the page's `lang`, else the browser's languages. */
  locale?: string | null | undefined;
  /** Replaces built-in texts. */
  texts?: Partial<InboxTexts> | undefined;
  /** Called when an item is clicked. Call `event.preventDefault()` to handle its `url` in your router. */
  onOpen?: ((item: InboxItem, event: MouseEvent) => void) | undefined;
}

/** Return the key of the status text for `state`, which is undefined without a recipient or token. */
export function selectStatusText(state: InboxState | undefined): keyof InboxTexts | undefined {
  if (!state || state.status === "loading") return "loading";
  if (state.status === "failed" && !state.items.length) return "load-failed";
  if (state.connection === "stopped") return "stopped";
  if (state.actionError) return "failed";
  if (state.status === "failed" || state.connection === "reconnecting") return "offline";
  return state.items.length ? undefined : "empty";
}

export class InboxView {
  readonly #root: ShadowRoot;
  readonly #badge = createElement("span", { part: "count", "aria-hidden": "true" });
  readonly #bell = createElement(
    "button",
    { part: "bell", popovertarget: "panel" },
    createIcon("bell"),
    this.#badge,
  );
  readonly #heading = createElement("strong");
  readonly #readAllButton = createButton(() => this.#store?.markAllRead(), "text-button");
  readonly #status = createElement("p", { class: "note", role: "status" });
  readonly #retryButton = createButton(() => this.#store?.refresh(), "text-button wide");
  readonly #list = createElement("ul");
  readonly #moreButton = createButton(() => this.#store?.loadMore(), "text-button wide");
  readonly #panel = createElement(
    "div",
    { part: "panel", id: "panel", popover: "", role: "dialog", tabindex: "-1" },
    createElement("header", {}, this.#heading, this.#readAllButton),
    this.#status,
    this.#retryButton,
    this.#list,
    this.#moreButton,
  );
  #rows = new Map<string, ItemRow>();
  #options: InboxViewOptions = {};
  #store: InboxStore | undefined;
  #unsubscribe: (() => void) | undefined;
  /** Set while the panel is open. Aborting it removes the listeners that position the panel. */
  #openState: AbortController | undefined;
  /** The newest unseen item for which the items were marked as seen. */
  #seenItemId: string | undefined;

  constructor(host: HTMLElement) {
    const sheet = new CSSStyleSheet(); // Unlike a style element, it is not blocked by a content security policy.
    sheet.replaceSync(INBOX_STYLES);
    this.#root = host.shadowRoot ?? host.attachShadow({ mode: "open" });
    this.#root.adoptedStyleSheets = [sheet];
    this.#root.replaceChildren(this.#bell, this.#panel);
    this.#panel.onbeforetoggle = ({ newState }) =>
      newState === "open" ? this.#handleOpen() : this.#handleClose();
    this.#render();
  }

  setOptions(options: InboxViewOptions): void {
    this.#options = options;
    this.#render();
  }

  /** Display `store`. With undefined, unsubscribe from the previous one. */
  setStore(store: InboxStore | undefined): void {
    this.#unsubscribe?.();
    this.#store = store;
    this.#rows.clear();
    this.#unsubscribe = store?.subscribe(() => this.#render());
    if (!store) this.#closePanel();
    this.#render();
  }

  #closePanel(): void {
    if (this.#panel.matches(":popover-open")) this.#panel.hidePopover();
    this.#openState?.abort(); // Removing an open popover from the document fires no event.
    this.#openState = undefined;
  }

  #handleOpen(): void {
    this.#openState = new AbortController();
    const options = { signal: this.#openState.signal, capture: true, passive: true };
    for (const type of ["resize", "scroll"]) addEventListener(type, () => this.#positionPanel(), options);
    this.#seenItemId = undefined;
    this.#render();
    this.#positionPanel();
  }

  #handleClose(): void {
    this.#openState?.abort();
    this.#openState = undefined;
    if (this.#panel.contains(this.#root.activeElement)) this.#bell.focus();
  }

  #positionPanel(): void {
    const bell = this.#bell.getBoundingClientRect();
    const { clientWidth, clientHeight } = document.documentElement;
    const clamp = (value: number, max: number) =>
      Math.max(VIEWPORT_MARGIN, Math.min(value, max - VIEWPORT_MARGIN));
    const width = Math.min(MAX_PANEL_WIDTH, clientWidth - 2 * VIEWPORT_MARGIN);
    const left = bell.left < clientWidth / 2 ? bell.left : bell.right - width;
    const isBelow = bell.top < clientHeight / 2;
    const offset = clamp((isBelow ? bell.bottom : clientHeight - bell.top) + 6, clientHeight);
    Object.assign(this.#panel.style, {
      left: `${clamp(left, clientWidth - width)}px`,
      top: isBelow ? `${offset}px` : "auto",
      bottom: isBelow ? "auto" : `${offset}px`,
      maxHeight: `${Math.min(MAX_PANEL_HEIGHT, clientHeight - offset - VIEWPORT_MARGIN)}px`,
    });
  }

  #render(): void {
    const state = this.#store?.getState();
    const { tag, language } = resolveLocale(this.#options.locale, this.#root.host);
    const overrides = Object.entries(this.#options.texts ?? {}).filter(([, text]) => text != null);
    const texts: InboxTexts = { ...INBOX_TEXTS[language], ...Object.fromEntries(overrides) };
    const unread = state?.unread ?? 0;
    const focused = this.#root.activeElement;
    const previousRows = [...this.#list.children];

    const label = unread ? `${texts.label}, ${formatCount(texts.unread, unread)}` : texts.label;
    setAttributes(this.#bell, { lang: tag, "aria-label": label });
    setAttributes(this.#panel, { lang: tag, dir: getDirection(language), "aria-label": texts.label });
    setText(this.#badge, unread > 99 ? "99+" : String(unread));
    setText(this.#heading, texts.label);
    setText(this.#readAllButton, texts["read-all"]);
    setText(this.#retryButton, texts.retry);
    setText(this.#moreButton, texts.more);
    const statusKey = selectStatusText(state);
    setText(this.#status, statusKey ? texts[statusKey] : "");
    this.#status.classList.toggle("placeholder", !state?.items.length);
    this.#badge.hidden = this.#readAllButton.hidden = !unread;
    this.#retryButton.hidden = statusKey !== "load-failed" && statusKey !== "stopped";
    this.#moreButton.hidden = !state?.hasMore;
    this.#renderRows(texts, tag);

    if (focused instanceof HTMLElement) this.#restoreFocus(focused, previousRows);
    this.#markItemsSeen();
  }

  #renderRows(texts: InboxTexts, locale: string): void {
    const store = this.#store;
    const rows = new Map<string, ItemRow>();
    if (store) {
      for (const item of store.getState().items) {
        const key = getItemKey(item);
        const row =
          this.#rows.get(key) ?? new ItemRow(item, store, (...args) => this.#handleItemOpen(...args));
        row.update(item, texts, locale);
        rows.set(key, row);
      }
    }
    this.#rows = rows;
    const elements = new Set<Element>([...rows.values()].map((row) => row.element));
    for (const child of [...this.#list.children]) if (!elements.has(child)) child.remove();
    let next = this.#list.firstElementChild;
    for (const element of elements) {
      if (element === next) next = element.nextElementSibling;
      else this.#list.insertBefore(element, next);
    }
  }

  #handleItemOpen(item: InboxItem, event: MouseEvent): void {
    this.#options.onOpen?.(item, event);
    // The application's router shows the item's page, which the panel would cover.
    if (event.defaultPrevented) this.#closePanel();
  }

  /** If `focused` is gone, focus a row or the panel. On another button, a second Enter would act again. */
  #restoreFocus(focused: HTMLElement, previousRows: Element[]): void {
    let target: Element | null | undefined = focused;
    if (!focused.isConnected) {
      const index = previousRows.findIndex((row) => row.contains(focused));
      const isConnected = (row: Element) => row.isConnected;
      target = previousRows.slice(index).find(isConnected) ?? previousRows.findLast(isConnected);
    } else if (focused.hidden) {
      target = focused === this.#moreButton ? this.#list.children[previousRows.length] : undefined;
    }
    if (target !== this.#root.activeElement)
      ((target ?? this.#panel) as HTMLElement).focus({ preventScroll: true });
  }

  #markItemsSeen(): void {
    if (!this.#openState || document.hidden) return;
    // One request for each new item, so that a failing request is not repeated on every render.
    const id = this.#store?.getState().items.find((item) => !item.seen_at)?.id;
    if (!id || id === this.#seenItemId) return;
    this.#seenItemId = id;
    this.#store?.markAllSeen();
  }
}
