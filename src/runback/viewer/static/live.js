// Keeps the parts of a page that are marked with data-live up to date. It loads after viewer.js.
"use strict";

const POLL_MS = 2000;
const served = new WeakMap();

function isInUse(part) {
  const selection = getSelection();
  const isTypedIn = part.dataset.touched || part.contains(one("textarea:focus, input:focus:not([data-pick])"));
  return isTypedIn || (!selection.isCollapsed && part.contains(selection.anchorNode));
}

function renew(part, fresh) {
  const html = fresh.outerHTML;
  if (html === served.get(part) || isInUse(part)) return;
  served.set(fresh, html);
  const { scrollTop } = part;
  const focused = document.activeElement.id;
  const kept = all("details[id], [data-pick], [aria-expanded]", part);
  part.replaceWith(fresh);
  for (const old of kept) {
    const now = document.getElementById(old.id);
    if (now) Object.assign(now, { open: old.open, checked: old.checked, ariaExpanded: old.ariaExpanded });
  }
  fresh.scrollTop = scrollTop;
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

async function poll() {
  if (!one("[data-live]")) return;
  if (!document.hidden) {
    const [url, turn] = [location.href, opening];
    const page = await load(url).catch(() => null);
    one("#offline").hidden = Boolean(page);
    for (const part of page && url === location.href && turn === opening ? all("[data-live]") : []) {
      const fresh = page.getElementById(part.id);
      if (fresh) renew(part, fresh);
    }
  }
  setTimeout(poll, POLL_MS);
}

addEventListener("input", ({ target }) => {
  const part = target.closest("[data-live]");
  if (part && !target.matches("[data-pick]")) part.dataset.touched = "yes";
});

addEventListener("DOMContentLoaded", () => {
  for (const part of all("[data-live]")) served.set(part, part.outerHTML);
  setTimeout(poll, POLL_MS);
});
