/* Runs an editor's commands without a page load, updates its preview, and keeps unsaved input in the tab.

The server renders every state of the form, so the editors also work without this script. */

const PREVIEW_DELAY_MS = 250;
const getForm = () => document.querySelector("#editor");
const storageKey = `tocsin-draft ${getForm().dataset.storageKey}`;
let previewTimer, previewController;

function readFields(command) {
  const fields = new URLSearchParams(new FormData(getForm()));
  fields.set("command", command);
  return fields;
}

/* Session storage survives a reload, a visit to another page and a new sign-in. Secrets are not stored. */
function storeDraft() {
  const fields = readFields("refresh");
  for (const input of getForm().querySelectorAll(".masked, [name=csrf]")) fields.delete(input.name);
  try {
    sessionStorage.setItem(storageKey, fields);
  } catch {
    sessionStorage.removeItem(storageKey); // The draft exceeds the quota, and an older one must not be restored.
  }
}

function showRequestError(message) {
  const banner = document.querySelector("#request-error");
  banner.querySelector("span").textContent = message;
  banner.hidden = false;
}

/* Return the form in the response to `fields`. Return nothing after an error, a save or a deletion. */
async function postFields(fields, signal) {
  let response, page;
  try {
    response = await fetch(getForm().getAttribute("action"), { method: "POST", body: fields, headers: { "Tocsin-Editor": "1" }, signal });
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch (error) {
    if (error.name !== "AbortError") showRequestError("Tocsin did not respond.");
    return;
  }
  if (response.status === 204) sessionStorage.removeItem(storageKey);
  if (response.status === 204 || response.redirected) {
    location.assign(response.headers.get("Location") ?? response.url); // The redirect is to the sign-in page.
    return new Promise(() => {}); // The form stays disabled until the next page has loaded.
  }
  const form = page.querySelector("#editor");
  if (!form) {
    const cause = page.querySelector("main [role=alert]")?.textContent ?? `The request failed with status ${response.status}.`;
    return showRequestError(cause);
  }
  document.querySelector("#request-error").hidden = true;
  for (const element of form.querySelectorAll("noscript")) element.remove(); // DOMParser parses their content.
  return document.adoptNode(form);
}

/* An email is posted to its iframe, because it needs a different content security policy than this page. */
function loadEmailFrame() {
  if (!document.querySelector("#preview .email-frame")) return;
  const form = Object.assign(document.createElement("form"), { method: "post", action: getForm().getAttribute("action"), target: "mail", hidden: true });
  for (const [name, value] of readFields("show-email")) {
    form.append(Object.assign(document.createElement("input"), { type: "hidden", name, value }));
  }
  document.body.append(form);
  HTMLFormElement.prototype.submit.call(form);
  form.remove();
}

function cancelPreview() {
  clearTimeout(previewTimer);
  previewController?.abort();
}

async function updatePreview() {
  previewController = new AbortController();
  const form = await postFields(readFields("preview"), previewController.signal);
  if (!form) return;
  for (const region of form.querySelectorAll("[data-preview]")) {
    document.getElementById(region.id).replaceChildren(...region.childNodes); // This keeps the scroll position.
  }
  loadEmailFrame();
}

/* Focus the element `id` or its first input. A move button at the end of its list is disabled. */
function moveFocus(id) {
  const element = document.getElementById(id);
  if (!element) return;
  for (let details = element.closest("details:not(.menu)"); details; details = details.parentElement.closest("details")) details.open = true;
  if (element.disabled) element.parentElement.querySelector("button:enabled").focus();
  else if (element.matches("input, select, textarea, button, summary, [tabindex]")) element.focus();
  else element.querySelector("input:not([type=hidden]), select, textarea, summary")?.focus();
}

async function runCommand(fields) {
  cancelPreview();
  const current = getForm();
  const focused = document.activeElement;
  current.firstElementChild.disabled = true; // Input during the request would be lost with the old form.
  const form = await postFields(fields);
  if (!form) {
    current.firstElementChild.disabled = false;
    focused.focus();
    return;
  }
  const openIds = [...current.querySelectorAll("details[open][id]")].map((details) => details.id);
  for (const details of form.querySelectorAll("details")) details.open ||= openIds.includes(details.id);
  current.replaceWith(form);
  moveFocus(form.dataset.focus || focused.id);
  loadEmailFrame();
  if ("hasChanges" in form.dataset) storeDraft();
  else sessionStorage.removeItem(storageKey);
  return form;
}

document.addEventListener("submit", (event) => {
  if (event.target !== getForm() || event.defaultPrevented) return;
  event.preventDefault();
  const command = event.submitter.hidden && document.activeElement.dataset.command;
  runCommand(readFields(command || event.submitter.value));
});

document.addEventListener("input", (event) => {
  if (event.target.form !== getForm()) return;
  document.querySelector("#unsaved-label").hidden = false;
  document.querySelector("main > .banner.success")?.remove(); // It says that the previous input was saved.
  storeDraft();
  cancelPreview();
  if (document.querySelector("[data-preview]")) previewTimer = setTimeout(updatePreview, PREVIEW_DELAY_MS);
});

document.addEventListener("click", (event) => {
  if (event.target.closest("[data-discard]")) sessionStorage.removeItem(storageKey);
  const link = event.target.closest("#editor a[href^='#']");
  if (link) {
    event.preventDefault();
    moveFocus(decodeURIComponent(link.hash.slice(1)));
  }
});

/* A menu near the bottom of the viewport would open behind the Save button. The event does not bubble. */
document.addEventListener("toggle", (event) => event.target.matches(".menu[open]") && event.target.scrollIntoView({ block: "nearest" }), true);

/* After a save, the page in the back/forward cache has a disabled form with an outdated draft. */
addEventListener("pageshow", (event) => event.persisted && location.reload());

const storedDraft = sessionStorage.getItem(storageKey);
if (storedDraft) {
  const fields = new URLSearchParams(storedDraft);
  fields.set("csrf", getForm().elements.csrf.value);
  const form = await runCommand(fields);
  document.querySelector("#restored-draft").hidden = !form || !("hasChanges" in form.dataset);
} else {
  loadEmailFrame();
}
