// Keeps the parts of a page that are marked with data-live up to date. It loads after drafts.js.
"use strict";

const POLL_MS = 2000;
const served = new WeakMap();

function isChanged(field) {
  if (field.matches("select")) return field.selectedIndex !== Math.max([...field.options].findIndex((each) => each.defaultSelected), 0);
  return isChoice(field) ? field.checked !== field.defaultChecked : field.value !== field.defaultValue;
}

const isTypedIn = (form) => typedFields(form).some((field) => !field.matches("[data-pick]") && isChanged(field));
const isInUse = (form) => !one("[data-pick]", form) && (isTypedIn(form) || form.contains(document.activeElement));
const formKey = (form) => `${form.getAttribute("action")} ${form.getAttribute("id")}`;
const withItsRequest = (form) => form.closest("[data-request]") ?? form;

// Moves a form that is in use into the fresh part. It stays beside the request that it was drawn
// from, so that nobody confirms a call that was swapped under their hands.
function keep(form, fresh) {
  const twin = all("form", fresh).find((other) => formKey(other) === formKey(form));
  const notice = one("[data-outdated]", form);
  if (!notice && !isTypedIn(form) && !(twin && one(":is(input, textarea, select):focus", form))) return;
  if (notice) notice.hidden = twin?.elements.seen.value === form.elements.seen.value;
  return () => (twin ? withItsRequest(twin).replaceWith(withItsRequest(form)) : fresh.prepend(withItsRequest(form)));
}

function renew(part, fresh) {
  const html = fresh.outerHTML;
  if (html === served.get(part)) return;
  served.set(fresh, html);
  const { scrollTop } = part;
  const focused = document.activeElement;
  const states = all("details[id], [data-pick], [aria-expanded]", part);
  restoreDrafts(fresh);
  const moves = all("form", part).filter(isInUse).map((form) => keep(form, fresh));
  part.replaceWith(fresh);
  for (const move of moves) move?.();
  for (const old of states) {
    const now = document.getElementById(old.id);
    if (now) Object.assign(now, { open: old.open, checked: old.checked, ariaExpanded: old.ariaExpanded });
  }
  fresh.scrollTop = scrollTop;
  (focused.isConnected ? focused : document.getElementById(focused.id))?.focus({ preventScroll: true });
}

function holdsSelection(part) {
  const selection = getSelection();
  return !selection.isCollapsed && part.contains(selection.anchorNode) && !document.activeElement.matches("input, textarea");
}

function showStatus(text) {
  const badge = one("#offline");
  badge.hidden = !text;
  if (text && badge.textContent !== text) badge.textContent = text;
}

async function refresh() {
  const [url, turn] = [location.href, opening];
  const page = await load(url).catch(() => null);
  if (!page) return showStatus("Not connected");
  if (url !== location.href || turn !== opening || one("form[aria-busy]")) return;
  const parts = all("[data-live]");
  showStatus(parts.some(holdsSelection) ? "Paused while text is selected" : "");
  for (const part of parts) {
    const fresh = page.getElementById(part.id);
    if (fresh && !holdsSelection(part)) renew(part, fresh);
  }
}

async function poll() {
  try {
    if (one("[data-live]") && !document.hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

addEventListener("DOMContentLoaded", () => setTimeout(poll, POLL_MS));

// This runs before drafts are restored, so that it notes the markup as the server sent it.
document.addEventListener("readystatechange", () => {
  for (const part of all("[data-live]")) served.set(part, part.outerHTML);
}, { once: true });
