/* Progressive enhancements. Every console page also works without JavaScript. */

const SESSION_POLL_MILLISECONDS = 2000;
const context = document.querySelector(".console").dataset;

/* A failed form's page is the response to its POST request. Use the page's own URL for reloads and relative links. */
if ("failed" in context && !document.querySelector("[data-interruption]")) history.replaceState(null, "", context.page);

document.addEventListener("submit", (event) => {
  const message = event.submitter?.dataset.confirm;
  if (message && !confirm(message)) event.preventDefault();
});

/* Detect that the session has ended, or that its tenant, role or CSRF token has changed. */
async function checkSession() {
  const response = await fetch("/console/session", { redirect: "manual" }).catch(() => null);
  if (response?.type === "opaqueredirect") {
    document.body.hidden = true;
    location.replace(`/console/sign-in?${new URLSearchParams({ next: context.page, tenant: context.tenant })}`);
  }
  if (!response?.ok) return;
  const session = await response.json();
  let banner = document.querySelector("form:has([data-current-tenant])");
  if (session.tenant.id !== context.tenant) {
    if (!banner) {
      const template = document.querySelector("#tenant-switched");
      banner = template.content.firstElementChild.cloneNode(true);
      template.after(banner);
    }
    banner.querySelector("[data-current-tenant]").textContent = session.tenant.name;
    banner.elements.csrf.value = session.csrf;
  } else if (session.access !== context.access) {
    document.dispatchEvent(new Event("interruption"));
    history.replaceState(null, "", context.page);
    location.reload();
  } else {
    banner?.remove();
    for (const input of document.querySelectorAll("input[name=csrf]")) input.value = session.csrf;
  }
}
const checkVisibleSession = () => document.hidden || checkSession();
setInterval(checkVisibleSession, SESSION_POLL_MILLISECONDS);
document.addEventListener("visibilitychange", checkVisibleSession);

const current = document.querySelector(".sidebar [aria-current]");
current?.parentElement.scrollTo(current.offsetLeft - 80, current.offsetTop - current.parentElement.clientHeight - 40);

async function parseElement(response, selector) {
  return new DOMParser().parseFromString(await response.text(), "text/html").querySelector(selector);
}

/* Each response has new submit ids, which are not a change of content. */
const serializeContent = (element) => element.innerHTML.replaceAll(/name="_submit_id" value="\w+"/g, "");

/* Reload the element with data-live="N" every N seconds, unless it has the focus or text is selected. */
async function refreshLiveRegion(currentHtml) {
  const isUserActive = () => document.querySelector("[data-live]:focus-within") || !getSelection().isCollapsed;
  try {
    const response = !document.hidden && !isUserActive() && (await fetch(context.page, { headers: { "X-Live-Refresh": "1" } }));
    const selector = `[data-tenant="${CSS.escape(context.tenant)}"] [data-live]`;
    const replacement = response.ok && (await parseElement(response, selector));
    if (replacement && serializeContent(replacement) !== currentHtml && !isUserActive()) {
      currentHtml = serializeContent(replacement);
      document.querySelector("[data-live]").replaceWith(replacement);
    }
  } catch {
    // The next poll retries the request.
  }
  setTimeout(refreshLiveRegion, 1000 * live.dataset.live, currentHtml);
}
const live = document.querySelector("[data-live]");
if (live) setTimeout(refreshLiveRegion, 700, serializeContent(live));

/* Submit the inbox demo's form without a page load, so that the widget's live update is visible. */
document.querySelector("form[data-background-submit]")?.addEventListener("submit", async (event) => {
  event.preventDefault();
  const form = event.target;
  const response = await fetch(form.action, { method: "POST", body: new URLSearchParams(new FormData(form)) });
  if (!response.ok) return form.submit();
  form.elements._submit_id.value = crypto.getRandomValues(new Uint32Array(3)).join("");
});
