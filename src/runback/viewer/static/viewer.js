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
  const target = one(isGoing ? `[data-go="${name}"]` : `[data-key="${name}"]`);
  isGoing = event.key === "g";
  if (target) {
    event.preventDefault();
    target.matches("input") ? target.select() : target.click();
    if (target.matches("input")) target.focus();
  } else if (event.key === "j" || event.key === "k") {
    move(event.key === "j" ? 1 : -1);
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
  } else if (target.id === "compare") {
    // The list is newest first, and a fork belongs on the right.
    const picked = all("[data-pick]:checked");
    const [a, b] = picked[1].closest(".inner") ? picked : picked.reverse();
    location = `/compare?${new URLSearchParams({ a: a.value, b: b.value })}`;
  }
});

addEventListener("input", ({ target }) => {
  if (target.matches("[data-pick]")) {
    one("#compare").disabled = all("[data-pick]:checked").length !== 2;
  } else if (target.matches("[data-submit]")) {
    target.form.submit();
  }
});

addEventListener("DOMContentLoaded", () => {
  if (isSplit()) one(".has-step .step[aria-current]")?.scrollIntoView({ block: "nearest" });
});
