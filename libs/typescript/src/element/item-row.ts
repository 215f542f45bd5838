import type { InboxStore } from "../browser/inbox-store.ts";
import type { InboxItem } from "../generated/models.ts";
import { createButton, createElement, createIcon, setAttributes, setText } from "./dom.ts";
import { formatCount, formatRelativeTime, parseHttpUrl } from "./format.ts";
import type { InboxTexts } from "./texts.ts";

/** One item of the list. It is updated in place, so that the focus stays on the same item. */
export class ItemRow {
  readonly element: HTMLLIElement;
  readonly #link = createElement("a", { dir: "auto" });
  readonly #count = createElement("span", { part: "item-count", role: "img" });
  readonly #text = createElement("p", { dir: "auto" });
  readonly #time = createElement("time");
  readonly #readButton: HTMLButtonElement;
  readonly #deleteButton: HTMLButtonElement;
  #item: InboxItem;

  constructor(item: InboxItem, store: InboxStore, onOpen: (item: InboxItem, event: MouseEvent) => void) {
    this.#item = item;
    const toggleRead = () => (this.#item.read_at ? store.markUnread : store.markRead)(this.#item.id);
    const markRead = () => this.#item.read_at || store.markRead(this.#item.id);
    this.#readButton = createButton(toggleRead, "", createIcon("check"), createIcon("circle"));
    this.#deleteButton = createButton(() => store.deleteItem(this.#item.id), "", createIcon("cross"));
    this.#link.onclick = (event) => {
      // The second click of a double click on Delete can land on the link of the next item.
      if (event.detail > 1) return event.preventDefault();
      markRead();
      onOpen(this.#item, event);
    };
    this.#link.onauxclick = (event) => void (event.button === 1 && markRead());
    const content = createElement("div", {}, this.#link, this.#count, this.#text, this.#time);
    const attributes = { part: "item", tabindex: "-1" };
    this.element = createElement("li", attributes, content, this.#readButton, this.#deleteButton);
  }

  update(item: InboxItem, texts: InboxTexts, locale: string): void {
    this.#item = item;
    this.element.classList.toggle("unread", !item.read_at);
    setAttributes(this.#link, { href: parseHttpUrl(item.url, document.baseURI), id: `title-${item.id}` });
    setText(this.#link, item.title || item.text || "");
    setText(this.#text, (item.title && item.text) || "");
    const { count } = item;
    this.#count.hidden = count < 2;
    this.#count.ariaLabel = formatCount(texts.messages, count);
    setText(this.#count, count < 2 ? "" : String(count));
    this.#time.dateTime = item.created_at;
    setText(this.#time, formatRelativeTime(item.created_at, Date.now(), locale));
    const setLabel = (button: Element, label: string) =>
      setAttributes(button, { title: label, "aria-label": label, "aria-describedby": this.#link.id });
    setLabel(this.#readButton, item.read_at ? texts["mark-unread"] : texts.read);
    setLabel(this.#deleteButton, texts.delete);
  }
}
