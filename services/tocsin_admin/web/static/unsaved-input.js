/* Keeps edited fields in sessionStorage across an interruption: a sign-in, an error page or a role change.
   Only edited fields are restored, so the others have their current values. Passwords are never stored. */

const STORAGE_KEY = "tocsin-unsaved-input";
const context = document.querySelector(".console")?.dataset;
const editedFields = new WeakSet();
const isToggle = (field) => ["checkbox", "radio"].includes(field.type);
const getFieldId = (field) => JSON.stringify([field.form.getAttribute("action"), field.name, isToggle(field) && field.value]);
const listFields = () =>
  [...document.querySelectorAll("form:has([name=_submit_id]) :is(input, select, textarea)")].filter(
    (field) => !["hidden", "password"].includes(field.type),
  );
const store = (input) => sessionStorage.setItem(STORAGE_KEY, JSON.stringify(input));
const stored = JSON.parse(sessionStorage.getItem(STORAGE_KEY));

function restoreFields(values) {
  for (const field of listFields().filter((field) => getFieldId(field) in values)) {
    field[isToggle(field) ? "checked" : "value"] = values[getFieldId(field)];
    editedFields.add(field);
  }
}

if (stored && document.querySelector("[data-interruption]")) {
  store({ ...stored, isInterrupted: true });
  document.querySelector("[data-unsaved-input-link]")?.setAttribute("href", stored.page);
} else if (stored) {
  const isSamePage = stored.page === context.page && stored.tenant === context.tenant;
  const isUnsaved = stored.isInterrupted || "failed" in context;
  if (isSamePage && isUnsaved) restoreFields(stored.values);
  sessionStorage.removeItem(STORAGE_KEY);
}

let isInterrupted = false;
document.addEventListener("interruption", () => (isInterrupted = true));
document.addEventListener("input", (event) => editedFields.add(event.target));
addEventListener("pagehide", () => {
  const fields = listFields().filter((field) => editedFields.has(field));
  const values = Object.fromEntries(fields.map((field) => [getFieldId(field), isToggle(field) ? field.checked : field.value]));
  if (fields.length) store({ page: context.page, tenant: context.tenant, values, isInterrupted });
});
document.querySelector("form[action$='/sign-out']")?.addEventListener("submit", () => {
  for (const field of listFields()) editedFields.delete(field);
  sessionStorage.clear();
});
