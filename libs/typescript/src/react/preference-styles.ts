/** `:where` has no specificity, so any rule of the application overrides these. */
export const PREFERENCE_STYLES = `
:where(.tocsin-preferences) { accent-color: var(--tocsin-accent, light-dark(#4740c4, #aaa6ff));
  overflow-wrap: anywhere; }
:where(.tocsin-preferences fieldset) { min-width: 0; margin: 0; padding: 14px 0 8px; border: 0;
  border-top: 1px solid color-mix(in srgb, currentColor 16%, transparent); }
:where(.tocsin-preferences legend) { float: inline-start; width: 100%; padding: 0; font-weight: 600; }
:where(.tocsin-preferences legend + *) { clear: both; }
:where(.tocsin-preferences p) { margin: 0; }
:where(.tocsin-preferences label) { display: inline-flex; align-items: center; gap: 8px; max-width: 100%;
  min-height: 44px; overflow-wrap: normal; }
:where(.tocsin-preferences [type=checkbox]) { flex: none; width: 18px; height: 18px; margin: 0; }
:where(.tocsin-preferences :is(select, button, [type=time])) { min-width: 0; padding: 6px 8px; font: inherit; }
:where(.tocsin-controls) { display: flex; flex-wrap: wrap; column-gap: 24px; }
:where(.tocsin-note) { color: color-mix(in srgb, currentColor 70%, transparent); font-size: 0.875em; }
:where(.tocsin-error) { color: light-dark(#b3202f, #ff9aa4); }
:where(.tocsin-preferences header) { padding-bottom: 12px; }
:where(.tocsin-preferences header button) { margin-top: 8px; font-size: 0.875em; text-align: start; }
:where(.tocsin-preferences :is(input, select)) { scroll-margin-bottom: 96px; }
:where(.tocsin-preferences footer) { position: sticky; bottom: 8px; width: fit-content; margin-inline-start: auto;
  font-size: 0.875em; }
:where(.tocsin-preferences footer p:not(:empty)) { padding: 6px 12px; box-shadow: 0 2px 8px #0003; border-radius: 8px;
  border: 1px solid color-mix(in srgb, currentColor 30%, transparent); background: var(--tocsin-background, Canvas); }
`;
