// Forms, which show the broker's reason when it refuses.

import { reasonOf } from "./api.js";
import { h } from "./dom.js";
import { announce, button } from "./parts.js";

/** @import { Child } from "./dom.js" */

/**
 * @typedef {object} Form
 * @property {({ node: HTMLElement } | false)[]} fields
 * @property {string} submit The button's label.
 * @property {() => Promise<string | void>} run Does it, and says what was done.
 * @property {boolean} [danger]
 */

/** @param {Form} spec @param {Child} [otherButtons] */
export function form({ fields, submit, run, danger }, otherButtons) {
  const problem = h("p", { class: "problem", role: "alert" });
  const outcome = h("p", { class: "outcome", role: "status" });
  const submitter = h("button", { type: "submit", class: danger ? "primary danger" : "primary" }, submit);
  const footer = h("footer", {}, problem, outcome, h("div", { class: "actions" }, otherButtons, submitter));
  const element = h(
    "form",
    {},
    fields.map((field) => field && field.node),
    footer,
  );
  // The browser cannot point at a mistake in a field that is folded away.
  element.addEventListener(
    "invalid",
    ({ target }) => target instanceof Element && target.closest("details")?.setAttribute("open", ""),
    true,
  );
  element.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (submitter.ariaDisabled) return;
    submitter.ariaDisabled = "true";
    problem.textContent = outcome.textContent = "";
    try {
      outcome.textContent = (await run()) ?? "";
      dispatchEvent(new Event("broker-changed"));
    } catch (error) {
      problem.textContent = reasonOf(error);
    }
    submitter.ariaDisabled = null;
  });
  return element;
}

/**
 * Opens a form over the page. It closes once it has succeeded, unless it is one to use again and again.
 * @param {string} title @param {Form & { repeats?: boolean }} spec
 */
export function openForm(title, spec) {
  const run = async () => {
    const done = await spec.run();
    if (spec.repeats) return done;
    dialog.close();
    return done ? announce(done) : undefined;
  };
  const cancel = button(spec.repeats ? "Close" : "Cancel", () => dialog.close());
  const dialog = h("dialog", { "aria-label": title }, h("h2", {}, title), form({ ...spec, run }, cancel));
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}

/**
 * Asks before something that cannot be undone. The focus starts on Cancel.
 * @param {string} verb @param {string} noun @param {string} name @param {string} consequence @param {Form["run"]} run
 */
export function confirm(verb, noun, name, consequence, run) {
  const node = h("div", { class: "question" }, h("code", {}, name), h("p", {}, consequence));
  openForm(`${verb} this ${noun}?`, { fields: [{ node }], submit: verb, danger: true, run });
}
