// Keeps the edits in a form for a fork or an experiment, and says what they change. It loads after viewer.js.
"use strict";

{
  const fieldsOf = (form) => all("textarea, select, input:not([type=hidden])", form);
  const keyOf = (form) => `edits ${new URL(form.action).pathname}`;
  const isTicked = (field) => field.type === "radio" || field.type === "checkbox";
  const ready = new WeakSet();

  // The server decides by the same rules, in viewer/forms.py.
  function isEdited(field) {
    if (field.name === "format" && !field.form.elements.result.dataset.recorded) return false;
    return field.value.trim() !== field.dataset.recorded.trim();
  }

  function describe(form) {
    const summary = one("[data-summary]", form);
    if (!summary) return;
    const choices = all("[data-change]", form);
    const edited = choices.filter((choice) => all("[data-recorded]", choice).some(isEdited));
    for (const choice of choices) choice.previousElementSibling.classList.toggle("edited", edited.includes(choice));
    const showing = choices.find((choice) => choice.dataset.change === form.elements.change.value);
    const needsNoEdit = showing && !one("[data-recorded]", showing);
    let text = "Nothing is changed yet.";
    if (edited.length) {
      text = `This changes ${edited.map((choice) => choice.dataset.noun).join(" and ")}.`;
      if (edited.length > 1) text += " With several changes, no single one will explain a difference.";
      if (needsNoEdit) text += " To use this tab instead, discard the edits.";
    } else if (needsNoEdit) {
      text = `This changes ${showing.dataset.noun}.`;
    }
    summary.hidden = false;
    if (one("span", summary).textContent !== text) one("span", summary).textContent = text;
    one("[data-discard]", summary).hidden = !edited.length;
  }

  function save(form) {
    const fields = fieldsOf(form).filter((field) => field.value !== field.dataset.recorded);
    const values = fields.map((field) => [field.name, field.value, field.checked]);
    describe(form);
    sessionStorage[keyOf(form)] = JSON.stringify({ values, source: form.dataset.edits });
  }

  // data-edits is empty for a blank form, "sent" for one that came back, or else the fork that filled it in.
  function restore(form) {
    const draft = JSON.parse(sessionStorage[keyOf(form)] ?? "null");
    const source = form.dataset.edits;
    if (draft && source !== "sent" && (!source || source === draft.source)) {
      for (const field of fieldsOf(form)) {
        const saved = draft.values.find(([name, value]) => name === field.name && (!isTicked(field) || value === field.value));
        if (isTicked(field)) field.checked = saved?.[2] ?? field.checked;
        else if (saved || "recorded" in field.dataset) field.value = saved?.[1] ?? field.dataset.recorded;
      }
    }
    if (source === "sent") form.dataset.edits = draft?.source ?? "";
    source ? save(form) : describe(form);
  }

  function prepare() {
    for (const form of all("form[data-edits]").filter((each) => !ready.has(each))) {
      ready.add(form);
      restore(form);
      const first = one("[aria-invalid]", form) ?? one("[name=change]:checked", form);
      if (form.contains(document.activeElement)) first?.focus({ preventScroll: true });
    }
    const result = one("a[data-result]");
    if (result) location.replace(result.href);
  }

  addEventListener("input", ({ target: { form } }) => {
    if (!form?.matches("[data-edits]")) return;
    // An estimate holds only for the values that it was made from.
    one("#estimate", form)?.remove();
    save(form);
  });

  addEventListener("click", ({ target }) => {
    if (!target.matches("[data-discard]")) return;
    for (const field of all("[data-recorded]", target.form)) field.value = field.dataset.recorded;
    one("[name=change]:checked", target.form).focus();
    target.dispatchEvent(new Event("input", { bubbles: true }));
  });

  addEventListener("DOMContentLoaded", () => {
    prepare();
    // A step's pane and the live parts are replaced without a page load.
    new MutationObserver(prepare).observe(document.body, { childList: true, subtree: true });
  });
}
