// Keeps what was typed into a form, times the work on it, and sends it once. It loads after viewer.js.
"use strict";

// A longer pause between two movements or keys is not counted as work.
const IDLE_MS = 30_000;
const typedFields = (form) => all("textarea, select, input:not([type=hidden])", form);
const isChoice = (field) => field.type === "radio" || field.type === "checkbox";
const draftKey = (form) => `draft ${form.action} ${form.id}`;

function saveDraft(form, isSent) {
  const values = typedFields(form).map((field) => [field.name, field.value, field.checked]);
  const { seen, seconds } = form.elements;
  sessionStorage[draftKey(form)] = JSON.stringify({ values, isSent, seen: seen.value, seconds: seconds.value });
}

// A draft comes back with the state that it was typed on, so the server still notices if that is stale.
function restoreDrafts(within) {
  for (const form of all("form[data-draft]", within)) {
    const draft = JSON.parse(sessionStorage[draftKey(form)] ?? "null");
    const isOutdated = draft?.seen !== form.elements.seen.value;
    if (!draft || (isOutdated && draft.isSent)) continue;
    for (const field of typedFields(form)) {
      const saved = draft.values.find(([name, value]) => name === field.name && (!isChoice(field) || value === field.value));
      if (saved && isChoice(field)) field.checked = saved[2];
      else if (saved) field.value = saved[1];
    }
    form.elements.seen.value = draft.seen;
    form.elements.seconds.value = draft.seconds;
    one("[data-outdated]", form).hidden = !isOutdated;
  }
}

let lastActivity = { form: null, time: 0 };

function countTime({ target }) {
  const area = target.closest?.("[data-request]") ?? target.closest?.("form");
  const form = area && one("[name=seconds]", area)?.form;
  const now = performance.now();
  if (form && form === lastActivity.form && now - lastActivity.time < IDLE_MS) {
    const { seconds } = form.elements;
    seconds.value = (Number(seconds.value) + (now - lastActivity.time) / 1000).toFixed(3);
  }
  lastActivity = { form, time: now };
}

for (const type of ["pointermove", "pointerdown", "keydown", "input", "focusin", "wheel"]) {
  addEventListener(type, countTime, { passive: true });
}

addEventListener("input", ({ target }) => {
  if (target.form?.matches("[data-draft]")) saveDraft(target.form, false);
});

addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.matches("[data-once]")) return;
  if (form.ariaBusy) return event.preventDefault();
  if (form.matches("[data-draft]")) saveDraft(form, true);
  form.ariaBusy = "true";
  // The person may stop the page from loading, or come back to it, and then has to be able to send again.
  setTimeout(() => (form.ariaBusy = null), 3000);
});

addEventListener("DOMContentLoaded", () => restoreDrafts(document));
