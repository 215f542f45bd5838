/** DOM helpers. Text is only ever inserted as text nodes. */

const ICON_PATHS = {
  bell: "M12 3a6 6 0 0 0-6 6v4l-2 4h16l-2-4V9a6 6 0 0 0-6-6zM10 20.5a2.5 2.5 0 0 0 4 0",
  check: "M5 12.5l4.5 4.5L19 7.5",
  circle: "M12 8a4 4 0 1 0 0 8 4 4 0 0 0 0-8z",
  cross: "M6 6l12 12M18 6L6 18",
};

/** Set each attribute, or remove it if its value is undefined. */
export function setAttributes(element: Element, attributes: Record<string, string | undefined>): void {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
}

/** Rewriting unchanged text would clear the user's selection, and make a screen reader repeat a status. */
export function setText(element: Element, text: string): void {
  if (element.textContent !== text) element.textContent = text;
}

export function createElement<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  attributes: Record<string, string> = {},
  ...children: Node[]
): HTMLElementTagNameMap[Tag] {
  const element = document.createElement(tag);
  setAttributes(element, attributes);
  element.append(...children);
  return element;
}

export function createIcon(name: keyof typeof ICON_PATHS): Element {
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  const path = document.createElementNS("http://www.w3.org/2000/svg", "path");
  setAttributes(svg, { viewBox: "0 0 24 24", "aria-hidden": "true", class: name });
  setAttributes(path, { d: ICON_PATHS[name] });
  svg.append(path);
  return svg;
}

/** Create a button that acts once on a double click or a held key. A repeat could hit the next item. */
export function createButton(action: () => void, className: string, ...children: Node[]): HTMLButtonElement {
  const button = createElement("button", { class: className }, ...children);
  button.onclick = (event) => void (event.detail <= 1 && action());
  button.onkeydown = (event) => void (event.repeat && event.key === "Enter" && event.preventDefault());
  return button;
}
