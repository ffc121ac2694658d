// Dead-letter and alternate exchanges. The broker takes any name for one, and drops the messages if nothing has it.

import { exists, suggestions } from "../common/api.js";
import { h } from "../common/dom.js";
import { checkField, nameField } from "../common/fields.js";
import { quoted } from "../common/format.js";
import { exchangeLink } from "../common/links.js";
import { badge, caution, code } from "../common/parts.js";

/** @import { Table } from "../common/types.js" */

/** @typedef {"dead-letter" | "alternate"} Role */

const LOST = { "dead-letter": "dead letters go nowhere", alternate: "messages that match no binding go nowhere" };
/** People take this for the default exchange's name, since addresses and permissions call it so. */
const ABOUT_DEFAULT = {
  "dead-letter": "The name of the default exchange is empty.",
  alternate: "The default exchange cannot be an alternate.",
};

/** @param {Role} role @param {string} name */
export function missingText(role, name) {
  const text = `The ${role} exchange ${quoted(name)} does not exist, so ${LOST[role]}.`;
  return name === "amq.default" ? `${text} ${ABOUT_DEFAULT[role]}` : text;
}

/** @param {string} vhost @param {string} name @param {boolean} isMissing */
export const fallbackLink = (vhost, name, isMissing) =>
  isMissing ? [code(name), " ", badge("does not exist", "warn")] : exchangeLink(vhost, name);

/** @param {Role} role @param {string} vhost @param {unknown} name */
async function warningOf(role, vhost, name) {
  if (typeof name !== "string" || name === "") return "";
  // A warning that cannot be worked out must not stop the form.
  return (await exists(["exchanges", vhost], name).catch(() => true)) ? "" : missingText(role, name);
}

/** What was done, and the warnings for the exchanges that it names. @param {string} done @param {string} vhost @param {Table} settings */
export async function withWarnings(done, vhost, settings) {
  const warnings = await Promise.all([
    warningOf("dead-letter", vhost, settings["x-dead-letter-exchange"] ?? settings["dead-letter-exchange"]),
    warningOf("alternate", vhost, settings["alternate-exchange"]),
  ]);
  return [`${done}.`, ...warnings].join(" ").trim();
}

/**
 * It reads an empty name for the default exchange, and `undefined` for none.
 * @param {Role} role @param {{ input: HTMLElement, read: () => string }} vhost @param {unknown} [value]
 */
export function fallbackField(role, vhost, value) {
  const isAlternate = role === "alternate";
  const name = nameField(
    isAlternate ? "Alternate exchange" : "Dead-letter exchange",
    (typed) => suggestions(["exchanges", vhost.read()], typed),
    { value, hint: isAlternate ? "Takes the messages that match no binding." : undefined },
  );
  const useDefault = checkField("Use the default exchange", {
    checked: !isAlternate && value === "",
    hint: "It sends to the queue that the dead-letter routing key names.",
  });
  const read = () => (useDefault.read() ? "" : name.read() || undefined);
  const warning = caution();
  const check = async () => {
    name.input.disabled = useDefault.read();
    const [home, chosen] = [vhost.read(), read()];
    const text = await warningOf(role, home, chosen);
    if (home === vhost.read() && chosen === read()) warning.textContent = text;
  };
  for (const { input } of [name, useDefault, vhost]) input.addEventListener("input", check);
  void check();
  const node = h("div", { class: "field" }, name.node, !isAlternate && useDefault.node, warning);
  return { node, read, mayBeEmpty: true };
}
