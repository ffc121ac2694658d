// Forms, which show the broker's reason when it refuses. None runs twice for one intent, or seems to stop once sent.

import { reasonOf } from "./api.js";
import { h } from "./dom.js";
import { announce, button, code } from "./parts.js";

/** @import { Child } from "./dom.js" */

const RECOUNT_MILLIS = 2000;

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
  // The broker often answers before the second click of a double click, or before a held key repeats. And a double
  // click that opens a dialog must not press what appears under it.
  footer.addEventListener("click", (event) => event.detail > 1 && ignore(event), true);
  element.addEventListener("keydown", (event) => {
    if (event.repeat && event.key === "Enter" && !(event.target instanceof HTMLTextAreaElement)) ignore(event);
  });
  element.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (submitter.ariaDisabled) return;
    submitter.ariaDisabled = "true";
    problem.textContent = outcome.textContent = "";
    try {
      outcome.textContent = (await run()) ?? "";
    } catch (error) {
      problem.textContent = reasonOf(error);
    }
    submitter.ariaDisabled = null;
    // What has failed may have been done in part.
    dispatchEvent(new Event("broker-changed"));
  });
  return element;
}

/** @param {Event} event */
function ignore(event) {
  event.preventDefault();
  event.stopPropagation();
}

/**
 * Opens a form over the page. It closes once it has succeeded, unless it is one to use again and again. While it runs it
 * cannot be closed, since a request cannot be taken back, unless it is one that stops when it is closed.
 * @param {string} title @param {Form & { repeats?: boolean, stoppable?: boolean }} spec
 */
export function openForm(title, spec) {
  // A form that loads something first can be asked for twice.
  if ([...document.querySelectorAll("dialog")].some((other) => other.open && other.ariaLabel === title)) return;
  /** @param {boolean} isLocked */
  const lock = (isLocked) => {
    cancel.disabled = isLocked;
    cancel.title = isLocked ? "The request has been sent, and cannot be taken back." : "";
    dialog.setAttribute("closedby", isLocked ? "none" : "closerequest");
  };
  const run = async () => {
    lock(!spec.stoppable);
    try {
      const done = await spec.run();
      if (spec.repeats && dialog.open) return done;
      dialog.close();
      return done ? announce(done) : undefined;
    } catch (error) {
      // The browser's Back button closes any dialog.
      if (!dialog.open) announce(reasonOf(error));
      throw error;
    } finally {
      lock(false);
    }
  };
  const cancel = button(spec.repeats ? "Close" : "Cancel", () => dialog.close());
  const dialog = h("dialog", { "aria-label": title }, h("h2", {}, title), form({ ...spec, run }, cancel));
  dialog.addEventListener("cancel", (event) => cancel.disabled && event.preventDefault());
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}

/** @param {string} name @param {Child} consequence */
export const question = (name, consequence) => ({
  node: h("div", { class: "question" }, code(name), h("p", {}, consequence)),
});

/**
 * Asks before something that cannot be undone. The focus starts on Cancel.
 * @param {string} verb @param {string} noun @param {string} name @param {Child} consequence @param {Form["run"]} run
 */
export function confirm(verb, noun, name, consequence, run) {
  openForm(`${verb} this ${noun}?`, { fields: [question(name, consequence)], submit: verb, danger: true, run });
}

/**
 * A consequence whose figures stay current for as long as its dialog is open.
 * @template T @param {() => Promise<T>} load @param {(data: T | undefined) => string} describe
 * @param {T} [known] What the page has loaded already.
 */
export function recounted(load, describe, known) {
  const text = h("span", {}, describe(known));
  const update = async () => {
    // Without figures, the words still say what goes.
    text.textContent = describe(await load().catch(() => undefined));
    setTimeout(resume, RECOUNT_MILLIS);
  };
  const resume = () => {
    if (text.isConnected) void update();
    // The dialog is off the page while it waits for a new login.
    else if (text.closest("dialog")?.open) setTimeout(resume, RECOUNT_MILLIS);
  };
  void update();
  return text;
}
