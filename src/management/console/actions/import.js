// Importing a definitions file. A dry run comes first, and its preview says where the file goes and what it would do.

import { ApiError, get, named, request, within } from "../common/api.js";
import { h, replace } from "../common/dom.js";
import { openForm, question } from "../common/form.js";
import { count, literal, plural, quoted, visible } from "../common/format.js";
import { parseExactly } from "../common/json.js";
import { badge, card, caution, note } from "../common/parts.js";
import { session } from "../common/session.js";
import { table } from "../common/table.js";

/** @import { Child } from "../common/dom.js" */
/** @import { Queue, Table } from "../common/types.js" */

/** @typedef {Record<"section" | "vhost" | "name" | "destination", string | null> & { kind: string, index: number | null, message: string }} Finding */
/** @typedef {{ vhost: string, name: string, before: Table, after: Table }} Change */
/** With the messages that its queue holds now. @typedef {Change & { held: number, excess: number }} ChangedQueue */
/** @typedef {{ loaded: Record<string, number>, error_count: number, errors: Finding[], warning_count: number, warnings: Finding[] }} Report */
/** @typedef {Report & { changed_queues: { count: number, items: ChangedQueue[] } }} DryRun */
/** The target is a virtual host, or empty for the whole broker. @typedef {{ name: string, text: string, target: string }} Upload */

/** A browser lays out a longer table too slowly. */
const FINDINGS_SHOWN_MAX = 1000;
const VHOSTS_NAMED = 8;
const LISTS_OF_VHOSTS = ["queues", "exchanges", "bindings", "policies", "parameters"];
const LISTS_OF_BROKER = ["users", "vhosts", "permissions", "topic_permissions", "global_parameters"];
/** A queue that gets one of these may lose messages that it holds. */
const DROPPING_KEYS = ["max-length", "max-length-bytes", "message-ttl", "max-age", "expires", "overflow"];

/** @template T @param {string} route @param {Upload} upload @param {Record<string, boolean>} query @returns {Promise<T>} */
const send = async (route, { text, target }, query) =>
  parseExactly(await request("POST", within(route, target), { query, body: text }));

/** @param {[vhost: string, changes: Change[]]} group @returns {Promise<ChangedQueue[]>} */
async function withCounts([vhost, changes]) {
  const names = changes.map(({ name }) => name);
  /** A queue whose node is down has no counts. @type {({ name: string } & Partial<Queue>)[]} */
  const queues = await named(["queues", vhost], names);
  return changes.map((change) => {
    const { messages: held = 0, messages_ready: ready = 0 } = queues.find(({ name }) => name === change.name) ?? {};
    const { overflow, "max-length": limit = ready } = change.after;
    return { ...change, held, excess: overflow === "drop-head" ? Math.max(0, ready - Number(limit)) : 0 };
  });
}

/** @param {Upload} upload @returns {Promise<DryRun>} */
export async function dryRun(upload) {
  /** @type {Report & { changed_queues: { count: number, items: Change[] } }} */
  const report = await send("definitions-dry-run", upload, { effects: true });
  const { count: total, items } = report.changed_queues;
  const counted = await Promise.all([...Map.groupBy(items, ({ vhost }) => vhost)].map(withCounts));
  return { ...report, changed_queues: { count: total, items: counted.flat() } };
}

/** What must still hold when the user agrees. Counts change all the time, so it has only which queues are too long. @param {DryRun} report */
const essence = (report) =>
  JSON.stringify(report, (key, value) => (key === "held" ? undefined : key === "excess" ? value > 0 : value));

/** @param {Report} report */
export const withWarnings = ({ warning_count: number }) => (number === 0 ? "" : `, with ${plural(number, "warning")}`);

/** @param {string} list */
const listName = (list) => list.replace("_", " ");

/** @param {Report} report */
const loadedText = ({ loaded }) =>
  Object.entries(loaded)
    .map(([list, number]) => `${listName(list)}: ${count(number)}`)
    .join(", ") || "nothing";

/** @param {string[]} names */
const vhostNames = (names) =>
  names.slice(0, VHOSTS_NAMED).map(quoted).join(", ") +
  (names.length > VHOSTS_NAMED ? ` and ${count(names.length - VHOSTS_NAMED)} more` : "");

/** @param {Upload} upload @returns {(list: string) => (Table | null)[]} */
function readLists({ text }) {
  const file = JSON.parse(text);
  return (list) => (Array.isArray(file[list]) ? file[list] : []);
}

/** Where the file goes, and what is amiss if it was not made for that. @param {Upload} upload */
function placement(upload) {
  const [{ target }, entriesOf] = [upload, readLists(upload)];
  const given = new Set(LISTS_OF_VHOSTS.flatMap(entriesOf).map((entry) => entry?.vhost ?? undefined));
  const homes = [...given].filter((name) => typeof name === "string");
  if (!target) {
    const all = [...new Set([...homes, ...(given.has(undefined) ? ["/"] : [])])];
    return {
      where: `the whole broker${all.length > 0 ? `, with its queues, exchanges and policies in ${vhostNames(all)}` : ""}`,
      cautions: given.has(undefined)
        ? [
            "It has entries that name no virtual host, as the export of a single one does. They go into “/”. If they belong elsewhere, cancel and choose that under “Import into”.",
          ]
        : [],
    };
  }
  const [others, left] = [
    homes.filter((name) => name !== target),
    LISTS_OF_BROKER.filter((list) => entriesOf(list).length > 0),
  ];
  return {
    where: `the virtual host ${quoted(target)}`,
    cautions: [
      others.length > 0 && `What it has for ${vhostNames(others)} is all put into ${quoted(target)}.`,
      left.length > 0 &&
        `It is a file of a whole broker, and its ${left.map(listName).join(", ")} are left out. To have them, cancel and choose “The whole broker”.`,
    ].filter(Boolean),
  };
}

/** @param {ChangedQueue} change */
function lossText({ before, after, held, excess }) {
  if (held === 0 || DROPPING_KEYS.every((key) => !(key in after) || literal(after[key]) === literal(before[key])))
    return "";
  const fate = "dead-letter-exchange" in after ? "dead-lettered or dropped" : "dropped";
  const isOnlyLength = DROPPING_KEYS.every((key) => key === "max-length" || key === "overflow" || !(key in after));
  if (excess === 0) return isOnlyLength ? "" : `Its ${plural(held, "message")} may be ${fate}.`;
  const rest = isOnlyLength ? "" : ", and the rest may be";
  return `${count(excess)} of its ${plural(held, "message")} will be ${fate} at once${rest}.`;
}

/** @param {ChangedQueue} change */
const differences = ({ before, after }) =>
  Object.keys({ ...before, ...after })
    .filter((key) => literal(before[key]) !== literal(after[key]))
    .map((key) => `${key}: ${literal(before[key]) ?? "none"} → ${literal(after[key]) ?? "none"}`)
    .join(", ");

/** The queues that exist, and that the file's policies change. @param {DryRun} report @returns {Child} */
function queueEffects({ changed_queues: { items, count: total } }) {
  if (total === 0) return false;
  const lines = items
    .map((change) => ({ change, loss: lossText(change) }))
    .toSorted((a, b) => Number(!a.loss) - Number(!b.loss))
    .map(({ change, loss }) =>
      h(
        "li",
        {},
        `${quoted(change.name)} in ${quoted(change.vhost)}: ${differences(change)}. `,
        loss && h("strong", { class: "problem" }, loss),
      ),
    );
  const unlisted =
    total > items.length && h("li", {}, `${count(total - items.length)} more, which may lose messages too.`);
  return [h("p", {}, `Its policies change ${plural(total, "existing queue")}:`), h("ul", {}, lines, unlisted)];
}

/** @param {Report} report */
export function findings(report) {
  const rows = [...report.errors, ...report.warnings].slice(0, FINDINGS_SHOWN_MAX);
  const unshown = report.error_count + report.warning_count - rows.length;
  const list = table(
    [
      { title: "Kind", cell: ({ kind }) => badge(kind, kind === "invalid" ? "bad" : "warn") },
      { title: "Entry", cell: ({ section, index }) => (section ?? "file") + (index === null ? "" : `[${index}]`) },
      { title: "Virtual host", cell: ({ vhost }) => vhost },
      { title: "Name", cell: ({ name, destination }) => (destination === null ? name : `${name} → ${destination}`) },
      { title: "Message", cell: ({ message }) => message },
    ],
    rows,
    { stacked: true },
  );
  return (
    rows.length > 0 && [list, unshown > 0 && note(`There are ${unshown} more. “leveret import --dry-run” lists them.`)]
  );
}

/** @param {Finding} finding */
const isOwnUser = ({ kind, section, name }) => kind === "replaced" && section === "users" && name === session.user.name;

/** What a dry run says of the file, apart from its findings. @param {Upload} upload @param {DryRun} report */
export function preview(upload, report) {
  const { where, cautions } = placement(upload);
  const shovels = readLists(upload)("parameters").filter((entry) => entry?.component === "shovel").length;
  return h(
    "div",
    { class: "effects" },
    h("p", {}, "It goes into ", h("strong", {}, where), "."),
    cautions.map((text) => caution(text)),
    shovels > 0 &&
      caution(`It has ${plural(shovels, "shovel")}. A shovel starts at once, and takes messages out of its source.`),
    report.warnings.some(isOwnUser) &&
      caution(
        `It replaces your own user, ${quoted(session.user.name)}. Another password ends your login, and other tags may lock you out.`,
      ),
    report.error_count > 0
      ? caution(`It has ${plural(report.error_count, "error")}, so it cannot be imported.`)
      : [h("p", {}, `It loads ${loadedText(report)}.`), queueEffects(report)],
  );
}

/** @param {Upload} upload @param {Report} report */
const result = (upload, report) => [
  card(
    "Result",
    note(
      `Imported ${upload.name} into ${placement(upload).where}${withWarnings(report)}. It loaded ${loadedText(report)}.`,
    ),
  ),
  report.warning_count > 0 && card("Warnings", findings(report)),
];

/** @param {Upload} upload @param {HTMLElement} resultArea */
export async function confirmImport(upload, resultArea) {
  const node = h("div", { class: "stack" });
  /** @param {DryRun} report */
  const show = (report) => {
    const list = findings(report);
    replace(node, preview(upload, report), list && h("div", { class: "card" }, list));
    return essence(report);
  };
  let shown = show(await dryRun(upload));
  openForm("Import this file?", {
    fields: [question(upload.name, ""), { node }],
    submit: "Import",
    danger: true,
    async run() {
      const [again, before] = [await dryRun(upload), shown];
      shown = show(again);
      const [error] = again.errors;
      if (error)
        throw new Error(
          `Nothing was imported. ${visible(error.name ?? error.section ?? "The file")}: ${error.message}`,
        );
      if (shown !== before)
        throw new Error("The broker has changed since the preview. Read it again before you import.");
      /** @type {Report} */
      const report = await send("definitions", upload, { report: true });
      replace(resultArea, result(upload, report));
      // If the file has changed the user's own password, the login form is all that they see next.
      await get(["whoami"]).catch((refusal) => {
        if (refusal instanceof ApiError)
          document.querySelector(".login")?.append(h("div", { class: "stack" }, result(upload, report)));
      });
      return `Imported ${upload.name}${withWarnings(report)}`;
    },
  });
}
