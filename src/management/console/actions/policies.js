// Adding and editing policies and operator policies.

import { put, refuseIfTaken } from "../common/api.js";
import { latest, withEdits } from "../common/edit.js";
import {
  choiceField,
  combined,
  fieldRow,
  filledIn,
  folded,
  newNameField,
  numberField,
  tableField,
  textField,
} from "../common/fields.js";
import { openForm } from "../common/form.js";
import { quoted, visible } from "../common/format.js";
import { isNumber } from "../common/json.js";
import { note } from "../common/parts.js";
import { vhostField } from "./declare.js";
import { fallbackField, withWarnings } from "./fallback.js";

/** @import { Field } from "../common/fields.js" */
/** @import { Policy, Table } from "../common/types.js" */

/** @typedef {{ list: string, noun: string, tag: "policymaker" | "administrator" }} Kind */

/** @type {Kind} */
export const ORDINARY = { list: "policies", noun: "policy", tag: "policymaker" };
/** @type {Kind} */
export const OPERATOR = { list: "operator-policies", noun: "operator policy", tag: "administrator" };

const QUEUE_TARGETS = ["queues", "classic_queues", "quorum_queues", "streams"];
const FOR_EXCHANGES = ["alternate-exchange", "shards-per-node", "routing-key"];
const FOR_BOTH = ["federation-upstream", "federation-upstream-set", "federation-upstream-pattern"];

/** The keys that mean nothing to what the policy applies to. @param {string} target @param {Table} definition */
export const misplacedKeys = (target, definition) =>
  Object.keys(definition).filter(
    (key) => target !== "all" && !FOR_BOTH.includes(key) && FOR_EXCHANGES.includes(key) !== (target === "exchanges"),
  );

/** @param {Table} definition */
const fittingTarget = (definition) =>
  ["queues", "exchanges"].find((target) => misplacedKeys(target, definition).length === 0) ?? "all";

/** @param {Kind} kind @param {Table} old @param {ReturnType<typeof vhostField>} vhost @returns {Record<string, Field<unknown>>} */
function namedSettings(kind, old, vhost) {
  const limits = {
    "message-ttl": numberField("Message TTL (ms)", { value: old["message-ttl"] }),
    expires: numberField("Delete when unused for (ms)", { value: old.expires }),
    "max-length": numberField("Max length", { value: old["max-length"] }),
    "max-length-bytes": numberField("Max bytes", { value: old["max-length-bytes"] }),
    overflow: choiceField("When full", ["", "drop-head", "reject-publish", "reject-publish-dlx"], {
      value: old.overflow,
    }),
    "delivery-limit": numberField("Delivery limit", { value: old["delivery-limit"], min: -1 }),
    "max-age": textField("Max age of a stream's messages", { value: old["max-age"], placeholder: "7D" }),
    "deduplication-window": numberField("Drop duplicates for (ms)", { value: old["deduplication-window"] }),
  };
  if (kind === OPERATOR) return limits;
  return {
    ...limits,
    "dead-letter-exchange": fallbackField("dead-letter", vhost, old["dead-letter-exchange"]),
    "dead-letter-routing-key": textField("Dead-letter routing key", { value: old["dead-letter-routing-key"] }),
    "alternate-exchange": fallbackField("alternate", vhost, old["alternate-exchange"]),
  };
}

/** @param {Kind} kind @param {Table} old @param {ReturnType<typeof vhostField>} vhost */
function definitionFields(kind, old, vhost) {
  // A value that its own field could not hold goes among the other settings.
  const usual = Object.entries(old).filter(([key, value]) =>
    isNumber(value)
      ? Number(value) >= (key === "delivery-limit" ? -1 : 0)
      : value !== "" || key === "dead-letter-exchange",
  );
  const settings = namedSettings(kind, Object.fromEntries(usual), vhost);
  const named = filledIn(settings);
  const unnamed = Object.entries(old).filter(([key]) => !Object.hasOwn(named, key));
  const others = tableField("Other settings", "setting", Object.fromEntries(unnamed));
  return {
    fields: [folded("Settings", Object.values(settings), true), others],
    read: () => combined(others.read(), filledIn(settings)),
  };
}

/** Until the user chooses for a new policy, it follows the settings. @param {Kind} kind @param {ReturnType<typeof definitionFields>} definition @param {string} [old] */
function targetField(kind, definition, old) {
  const targets = [...QUEUE_TARGETS, ...(kind === OPERATOR ? [] : ["exchanges", "all"])];
  const target = choiceField("Applies to", [...new Set([...targets, old ?? "queues"])], { value: old });
  let isChosen = old !== undefined || kind === OPERATOR;
  target.input.addEventListener("input", () => (isChosen = true));
  const follow = () => {
    try {
      if (!isChosen) target.input.value = fittingTarget(definition.read());
    } catch {
      // A setting is half typed, which saving reports.
    }
  };
  for (const { node } of definition.fields) node.addEventListener("input", follow);
  return target;
}

/** @param {Kind} kind @param {string} home @param {Policy} [old] */
export function savePolicy(kind, home, old) {
  const vhost = vhostField(home);
  const name = newNameField("Name");
  const pattern = textField("Pattern", {
    required: true,
    value: old?.pattern,
    hint: "A regular expression for names, such as ^orders\\.",
  });
  const priority = numberField("Priority", {
    value: old?.priority ?? 0,
    min: -Infinity,
    hint: "Only the highest that matches applies.",
  });
  const definition = definitionFields(kind, old?.definition ?? {}, vhost);
  const target = targetField(kind, definition, old?.["apply-to"]);
  const read = () => ({ pattern: pattern.read(), "apply-to": target.read(), priority: priority.read() ?? 0 });
  const [opened, openedDefinition] = [read(), definition.read()];

  /** An old policy may keep the useless keys that it has. */
  function refuseMisplaced() {
    const known = misplacedKeys(opened["apply-to"], openedDefinition);
    const key = misplacedKeys(target.read(), definition.read()).find((it) => !known.includes(it));
    if (key) throw new Error(`${key} has no effect on ${target.read().replace("_", " ")}. Change “Applies to”.`);
  }

  /** @param {string[]} list @returns {Promise<Table & { definition: Table }>} */
  async function policyToSave(list) {
    if (!old) {
      await refuseIfTaken(list, name.read());
      return { ...read(), definition: definition.read() };
    }
    /** @type {Policy} */
    const current = await latest(list, old.name);
    const merged = withEdits(current.definition, openedDefinition, definition.read());
    return { ...withEdits(current, opened, read()), definition: merged };
  }

  const advice = note("It takes effect at once. A queue that is beyond a new limit drops messages.");
  openForm(old ? `Edit ${visible(old.name)}` : `Add ${kind === OPERATOR ? "an" : "a"} ${kind.noun}`, {
    fields: [
      !old && fieldRow(name, vhost),
      pattern,
      fieldRow(target, priority),
      ...definition.fields,
      { node: advice },
    ],
    submit: "Save",
    async run() {
      refuseMisplaced();
      const [where, called] = old ? [old.vhost, old.name] : [vhost.read(), name.read()];
      const policy = await policyToSave([kind.list, where]);
      await put([kind.list, where, called], policy);
      return withWarnings(`Saved ${quoted(called)}`, where, policy.definition);
    },
  });
}
