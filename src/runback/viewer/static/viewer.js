// Every page works without this. It adds keys, and steps that open in place.
"use strict";

const root = document.documentElement;
const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

// Before the first paint, so that the other theme never flashes.
if (localStorage.theme) root.dataset.theme = localStorage.theme;

// The token is in a cookie by now. Left in the address, it would travel with every copied link.
const address = new URL(location);
if (address.searchParams.has("token")) {
  address.searchParams.delete("token");
  history.replaceState(null, "", address);
}

function toggleTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  localStorage.theme = root.dataset.theme =
    (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
}

async function load(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(response.statusText);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// Steps open beside the timeline

let opening = 0;
const isSplit = () => one(".split") && getComputedStyle(one(".split")).display === "grid";

async function openInPane(link) {
  const turn = ++opening;
  if (link.matches(".step")) {
    one(".step[aria-current]")?.removeAttribute("aria-current");
    link.setAttribute("aria-current", "step");
  }
  try {
    const page = await load(link.href);
    if (turn !== opening) return;
    history.pushState(null, "", link.href);
    shownAt = place();
    one("#pane").replaceWith(one("#pane", page));
    one("#pane [name=change]:checked")?.focus({ preventScroll: true });
  } catch {
    location = link.href;
  }
}

const place = () => location.pathname + location.search;
let shownAt = place();
addEventListener("popstate", () => place() !== shownAt && location.reload());

// Keys

let isGoing = false;

function move(by) {
  const items = all("[data-item]").filter((item) => item.checkVisibility());
  const at = items.indexOf(one("[data-item]:focus") ?? one(".step[aria-current]:not(#outcome)"));
  const item = items[at < 0 ? 0 : at + by];
  item?.focus();
  if (item?.matches("[data-pane]") && isSplit()) openInPane(item);
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("textarea, select, input:not([type=radio], [type=checkbox])")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const name = CSS.escape(event.key);
  const item = event.target.closest("[data-item]");
  const ofItem = item && one(`[data-item-key="${name}"]`, item);
  const target = isGoing ? one(`[data-go="${name}"]`) : (ofItem ?? one(`[data-key="${name}"]`));
  isGoing = event.key === "g";
  if (target) {
    event.preventDefault();
    target.matches("input") ? target.select() : target.click();
    if (target.matches("input")) target.focus();
  } else if (event.key === "j" || event.key === "k") {
    move(event.key === "j" ? 1 : -1);
  } else if (event.key === "Enter" && event.target === item) {
    one("summary", item)?.click();
  }
});

// Clicks and forms

addEventListener("click", (event) => {
  const target = event.target.closest("a, button");
  if (!target || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if (target.matches("[data-pane]") && isSplit()) {
    event.preventDefault();
    openInPane(target);
  } else if (target.matches("[data-back]") && history.length > 1) {
    event.preventDefault();
    history.back();
  } else if (target.matches("[aria-expanded]")) {
    target.ariaExpanded = String(target.ariaExpanded !== "true");
  } else if (target.id === "theme") {
    toggleTheme();
  } else if (target.matches("[data-score]")) {
    event.preventDefault();
    one("#score [name=step]").value = target.dataset.score;
    one("#score [name=value]").focus();
  } else if (target.id === "unfold") {
    const isOpening = all("#talk details:not([open])").length > 0;
    for (const fold of all("#talk details")) fold.open = isOpening;
  }
});

addEventListener("input", ({ target }) => {
  if (target.matches("[data-submit]")) target.form.requestSubmit();
});

// A filter's empty fields would only clutter the address.
addEventListener("formdata", ({ target, formData }) => {
  if (!target.matches("[role=search]")) return;
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
});

addEventListener("DOMContentLoaded", () => {
  if (isSplit()) one(".has-step .step[aria-current]")?.scrollIntoView({ block: "nearest" });
});
