export const INBOX_STYLES = `
:host { display: inline-block; vertical-align: middle;
  --accent: var(--tocsin-accent, light-dark(#4740c4, #aaa6ff));
  --border: color-mix(in srgb, CanvasText 12%, transparent);
  --muted: color-mix(in srgb, CanvasText 66%, transparent); }
* { box-sizing: border-box; }
[hidden], :host([hidden]) { display: none !important; }
svg { width: 18px; height: 18px; fill: none; stroke: currentColor; stroke-width: 1.8;
  stroke-linecap: round; stroke-linejoin: round; }
button { display: inline-grid; place-items: center; flex: none; min-width: 32px; min-height: 32px; padding: 6px;
  border: 0; border-radius: 8px; background: none; color: inherit; font: inherit; cursor: pointer; }
@media (hover: hover) { button:hover { background: var(--border); } }
@media (pointer: coarse), (width < 600px) { button { min-width: 44px; min-height: 44px; } }
:focus-visible { outline: 2px solid var(--accent); outline-offset: -2px; }
[part=bell] { position: relative; display: grid; width: 44px; height: 44px; }
[part=bell] svg { width: 24px; height: 24px; }
[part=count] { position: absolute; top: 1px; inset-inline-end: 1px; min-width: 18px; padding: 0 5px;
  border-radius: 9px; background: var(--tocsin-badge, #d12d3c); color: #fff; font-size: 11px; font-weight: 700;
  line-height: 18px; }
[part=panel] { inset: auto; width: min(400px, 100% - 16px); margin: 0; padding: 0; overflow: auto;
  overscroll-behavior: contain; scroll-padding-top: 52px; border: 1px solid var(--border); border-radius: 14px;
  background: var(--tocsin-background, Canvas); color: CanvasText; box-shadow: 0 16px 48px #0003;
  font-size: 14px; line-height: 1.45; text-align: start; }
header { position: sticky; top: 0; z-index: 2; display: flex; justify-content: space-between; align-items: center;
  gap: 8px; min-height: 52px; padding-inline: 16px 10px; background: inherit; }
.text-button { flex: initial; color: var(--accent); font-weight: 500; }
ul { margin: 0; padding: 0; list-style: none; }
li { position: relative; display: flex; align-items: start; gap: 2px; padding-block: 12px; padding-inline: 32px 8px;
  border-top: 1px solid var(--border); }
li.unread { background: color-mix(in srgb, var(--accent) 6%, transparent); }
li.unread::before { content: ""; position: absolute; top: 18px; inset-inline-start: 15px;
  border: 4px solid var(--accent); border-radius: 50%; }
li.unread .circle, li:not(.unread) .check { display: none; }
li div { flex: 1; min-width: 0; overflow-wrap: anywhere; }
li a { color: inherit; font-weight: 600; text-decoration: none; }
li a[href]::after { content: ""; position: absolute; inset: 0; }
li a[href]:hover { text-decoration: underline; }
li a:focus-visible { outline-offset: 1px; }
li p { width: fit-content; margin: 0; white-space: pre-line; }
li button { z-index: 1; color: var(--muted); }
[part=item-count] { margin-inline-start: 6px; padding: 0 7px; border-radius: 9px; background: var(--border);
  font-size: 12px; font-weight: 600; white-space: nowrap; }
time { display: block; color: var(--muted); font-size: 12px; }
.note { margin: 0; color: var(--muted); text-align: center; }
.note:not(:empty) { padding: 8px 16px; border-top: 1px solid var(--border); }
.note.placeholder:not(:empty) { padding-block: 44px; }
.wide { display: grid; width: 100%; padding: 12px; border-top: 1px solid var(--border); border-radius: 0; }
`;
