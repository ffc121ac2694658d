// Labelled controls, each with a way to read what it holds.

import { h } from "./dom.js";
import { visible } from "./format.js";
import { isNumber, isWhole, parseTyped } from "./json.js";
import { button, caution } from "./parts.js";

/** @import { Attributes } from "./dom.js" */
/** @import { LongNumber } from "./json.js" */
/** @import { Table } from "./types.js" */

/** @template T @typedef {{ node: HTMLElement, read: () => T }} Field */
/** @typedef {Attributes & { hint?: string }} Options Attributes for the control, and a line to go under it. */

let lastId = 0;
const newId = () => `field-${++lastId}`;

/** @param {string} label @param {HTMLElement} control @param {string} [hint] */
function labelled(label, control, hint) {
  control.id = newId();
  const help = hint && h("small", { id: newId() }, hint);
  if (help) control.setAttribute("aria-describedby", help.id);
  return h("div", { class: "field" }, h("label", { for: control.id }, label), control, help);
}

const VERBATIM = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };

/** @param {string} label @param {Options} [options] */
export function textField(label, { hint, ...attributes } = {}) {
  const input = h("input", { type: "text", ...VERBATIM, ...attributes });
  return { node: labelled(label, input, hint), input, read: () => input.value };
}

/** The name of something new. @param {string} label @param {Options} [options] */
export function newNameField(label, options) {
  const [field, warning] = [textField(label, { required: true, ...options }), caution()];
  field.input.addEventListener("input", () => {
    const name = field.read();
    warning.textContent = name === name.trim() ? "" : `The space at its end or start is part of it: ${visible(name)}`;
  });
  field.node.append(warning);
  return field;
}

/**
 * A whole number, by default not below zero. A browser's own number field would quietly make 30 of “30s”.
 * @param {string} label @param {Options & { min?: number }} [options] @returns {Field<number | LongNumber | undefined>}
 */
export function numberField(label, { min = 0, ...options } = {}) {
  // A phone's keypad for digits has no minus.
  const { node, input } = textField(label, { inputmode: min >= 0 && "numeric", ...options });
  const read = () => {
    const text = input.value.trim();
    if (text === "" && !input.required) return undefined;
    if (!isWhole(text)) throw new Error(`${label} must be a whole number, in digits only, and “${text}” is not.`);
    if (Number(text) < min) throw new Error(`${label} cannot be ${min === 0 ? "negative" : `below ${min}`}.`);
    return parseTyped(String(BigInt(text)));
  };
  return { node, read };
}

/**
 * A text field that offers names as the user types.
 * @param {string} label @param {(typed: string) => Promise<string[]>} suggest @param {Options} [options]
 */
export function nameField(label, suggest, options) {
  const list = h("datalist", { id: newId() });
  const field = textField(label, { list: list.id, ...options });
  const update = async () => {
    const typed = field.read();
    // The field works without suggestions, and submitting it reports whatever is wrong.
    const names = await suggest(typed).catch(() => []);
    if (typed === field.read())
      list.replaceChildren(
        ...names.map((value) => h("option", { value, label: visible(value) !== value && visible(value) })),
      );
  };
  field.input.addEventListener("focus", update);
  field.input.addEventListener("input", update);
  field.node.append(list);
  return field;
}

/** @param {string} label @param {Options} [options] @returns {Field<string>} */
export function areaField(label, { hint, ...attributes } = {}) {
  const area = h("textarea", { rows: 5, ...VERBATIM, ...attributes });
  return { node: labelled(label, area, hint), read: () => area.value };
}

/** @typedef {(string | [value: string, text: string])[]} Choices */

/** @param {Choices} choices @param {unknown} chosen @param {Attributes} [attributes] */
export function select(choices, chosen, attributes) {
  const pairs = choices.map((choice) => (typeof choice === "string" ? [choice, visible(choice)] : choice));
  return h(
    "select",
    attributes,
    pairs.map(([value, text]) => h("option", { value, selected: value === chosen }, text)),
  );
}

/** @param {string} label @param {Choices} choices @param {Options} [options] */
export function choiceField(label, choices, { hint, value, ...attributes } = {}) {
  const input = select(choices, value, attributes);
  return { node: labelled(label, input, hint), input, read: () => input.value };
}

/** @param {string} label @param {Options} [options] */
export function checkField(label, { hint, ...attributes } = {}) {
  const help = hint && h("small", { id: newId() }, hint);
  const input = h("input", { type: "checkbox", "aria-describedby": help && help.id, ...attributes });
  return {
    node: h("div", { class: "field tick" }, h("label", { class: "check" }, input, label), help),
    input,
    read: () => input.checked,
  };
}

/** An input would drop a string's line breaks, which JSON can spell. @param {unknown} value */
function typeOf(value) {
  if (isNumber(value)) return "number";
  return typeof value === "object" || (typeof value === "string" && /[\r\n]/.test(value)) ? "JSON" : typeof value;
}

/** One table of the pairs. Of two with the same name, one would be lost. @param {[string, unknown][]} pairs @returns {Table} */
function tableOf(pairs) {
  const twice = pairs.find(([name], index) => pairs.findIndex(([other]) => other === name) < index);
  if (twice) throw new Error(`“${twice[0]}” is given twice.`);
  return Object.fromEntries(pairs);
}

/** @param {Table[]} tables */
export const combined = (...tables) => tableOf(tables.flatMap((table) => Object.entries(table)));

/** @param {string} name @param {string} text @param {string} type */
function parseValue(name, text, type) {
  if (type === "string") return text;
  try {
    const value = parseTyped(text);
    if (type === "JSON" || typeOf(value) === type) return value;
  } catch (error) {
    if (error instanceof RangeError) throw error;
  }
  throw new Error(`The value of “${name}” is not ${type === "JSON" ? "JSON" : `a ${type}`}.`);
}

/**
 * Any number of names with typed values: headers, or arguments.
 * @param {string} label @param {string} noun What one row is. @param {Table} [initial] @returns {Field<Table>}
 */
export function tableField(label, noun, initial = {}) {
  /** @type {Set<() => [string, unknown]>} */
  const readers = new Set();
  const rows = h("div", { class: "pairs" });

  /** @param {string} name @param {unknown} value */
  const addRow = (name, value) => {
    const kind = typeOf(value);
    const text = kind === "string" ? value : JSON.stringify(value);
    const key = h("input", { ...VERBATIM, "aria-label": `Name of ${noun}`, placeholder: "name", value: name });
    const content = h("input", { ...VERBATIM, "aria-label": `Value of ${noun}`, placeholder: "value", value: text });
    const type = select(["string", "number", "boolean", "JSON"], kind, { "aria-label": `Type of ${noun}` });
    /** @returns {[string, unknown]} */
    const read = () => {
      if (!key.value && content.value) throw new Error(`The ${noun} with the value “${content.value}” needs a name.`);
      return [key.value, key.value && parseValue(key.value, content.value, type.value)];
    };
    const onclick = () => {
      readers.delete(read);
      row.remove();
      adder.focus();
      rows.dispatchEvent(new Event("input", { bubbles: true }));
    };
    const remover = h("button", { type: "button", class: "quiet", "aria-label": `Remove ${noun}`, onclick }, "×");
    const row = h("div", {}, key, content, type, remover);
    readers.add(read);
    rows.append(row);
    return key;
  };

  const adder = button(`Add ${noun}`, () => addRow("", "").focus(), "small");
  for (const [name, value] of Object.entries(initial)) addRow(name, value);
  return {
    node: h("fieldset", { class: "field" }, h("legend", {}, label), rows, adder),
    read: () => tableOf([...readers].map((read) => read()).filter(([name]) => name)),
  };
}

/** Fields side by side. @param {{ node: HTMLElement }[]} fields */
export const fieldRow = (...fields) => ({
  node: h(
    "div",
    { class: "field-row" },
    fields.map(({ node }) => node),
  ),
});

/** Fields that most people do not need. @param {string} title @param {{ node: HTMLElement }[]} fields @param {boolean} [open] */
export const folded = (title, fields, open = false) => ({
  node: h("details", { open }, h("summary", {}, title), fieldRow(...fields).node),
});

/**
 * The values of the fields that were filled in.
 * @param {Record<string, Field<unknown> & { mayBeEmpty?: boolean }>} fields Where an empty string means something, the
 *   field says so, and reads `undefined` for nothing.
 * @returns {Table}
 */
export function filledIn(fields) {
  const values = Object.entries(fields).flatMap(([name, { read, mayBeEmpty }]) => {
    const value = read();
    return value || value === 0 || (value === "" && mayBeEmpty) ? [[name, value]] : [];
  });
  return Object.fromEntries(values);
}
