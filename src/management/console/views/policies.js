import { OPERATOR, ORDINARY, misplacedKeys, savePolicy } from "../actions/policies.js";
import { remove, within } from "../common/api.js";
import { vhostColumn } from "../common/columns.js";
import { latest } from "../common/edit.js";
import { confirm } from "../common/form.js";
import { quoted } from "../common/format.js";
import { filterBar, filterOf, shortList } from "../common/list.js";
import { badge, button, card, code, empty, entries, heading, note } from "../common/parts.js";
import { homeVhost, may } from "../common/session.js";
import { table } from "../common/table.js";

/** @import { Kind } from "../actions/policies.js" */
/** @import { Page } from "../common/page.js" */
/** @import { Policy } from "../common/types.js" */

/** @param {Page} page */
export function policies(page) {
  /** @param {Kind} kind */
  const list = (kind) =>
    shortList(
      page,
      kind.list,
      within(kind.list, page.vhost),
      (/** @type {Policy[]} */ rows) => policyTable(page, kind, rows),
      { ...filterOf(page), sort: "name" },
    );
  /** @param {Kind} kind @param {string} style */
  const adder = (kind, style) =>
    may(kind.tag) && button(`Add ${kind.noun}`, () => savePolicy(kind, homeVhost(page)), style);
  return [
    heading("Policies", { actions: adder(ORDINARY, "primary") }),
    filterBar(page, "policies"),
    page.live(
      () => Promise.all([list(ORDINARY), list(OPERATOR)]),
      ([ordinary, operator]) => [
        card(
          "Policies",
          ordinary ||
            empty(
              page.query.name ? "No policies match" : "No policies",
              "Add one to set a TTL, a length limit or dead-lettering on all the queues whose names match, while they run.",
            ),
        ),
        (operator || may(OPERATOR.tag)) &&
          card(
            "Operator policies",
            operator || note("None. An operator policy caps what applications and policies may ask for."),
            adder(OPERATOR, "small"),
          ),
      ],
    ),
  ];
}

/** @param {Page} page @param {Kind} kind @param {Policy[]} rows */
function policyTable(page, kind, rows) {
  /** @param {Policy} policy */
  const controls = (policy) => {
    const destroy = () =>
      confirm(
        "Delete",
        kind.noun,
        policy.name,
        "Whatever it applies to loses its settings at once, and takes those of the next policy that matches.",
        async () => {
          await remove([kind.list, policy.vhost, policy.name]);
          return `Deleted ${quoted(policy.name)}`;
        },
      );
    const edit = async () => savePolicy(kind, policy.vhost, await latest([kind.list, policy.vhost], policy.name));
    return [button("Edit", edit, "small quiet"), button("Delete", destroy, "small quiet")];
  };
  return table(
    [
      { title: "Name", cell: (policy) => policy.name },
      vhostColumn(page),
      { title: "Pattern", minor: true, cell: (policy) => code(policy.pattern) },
      { title: "Applies to", minor: true, cell: (policy) => policy["apply-to"].replace("_", " ") },
      {
        title: "Definition",
        cell: (policy) => [entries(policy.definition), flaws(policy).map((flaw) => [" ", badge(flaw, "warn")])],
      },
      { title: "Priority", numeric: true, minor: true, cell: (policy) => policy.priority },
      may(kind.tag) && { title: "Actions", control: true, cell: controls },
    ],
    rows,
    { key: (policy) => [policy.vhost, policy.name], stacked: true },
  );
}

/** @param {Policy} policy */
function flaws({ definition, "apply-to": target, inert_keys: inert, missing_exchanges: missing }) {
  const useless = new Set([...inert, ...misplacedKeys(target, definition)]);
  return [
    ...[...useless].map((key) => `${key} has no effect`),
    ...missing.map((name) => `${quoted(name)} does not exist`),
  ];
}
