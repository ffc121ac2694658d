// Columns that several tables have.

import { count, literal, micros, rate, visible } from "./format.js";
import { badge, badges, muted } from "./parts.js";
import { session, spansVhosts } from "./session.js";
import { rateOf } from "./types.js";

/** @import { Page } from "./page.js" */
/** @import { Column } from "./table.js" */
/** @import { Declared, Exchange, MessageStats, Queue } from "./types.js" */

/** @param {Page} page @returns {Column<{ vhost: string }> | false} */
export const vhostColumn = (page) =>
  spansVhosts(page) && { title: "Vhost", sort: "vhost", minor: true, cell: (row) => muted(visible(row.vhost)) };

/** @param {string[]} online @param {string[]} members */
const onlineBadge = (online, members) =>
  badge(`${online.length}/${members.length}`, online.length < members.length ? "warn" : "plain", "Members online");

/** @returns {Column<{ node: string, state: string, members?: string[], online?: string[] }> | false} */
export const nodeColumn = () =>
  session.isCluster && {
    title: "Node",
    sort: "node",
    minor: true,
    cell: ({ node, state, members = [], online = [] }) => [
      muted(node.replace(/^leveret@/, "")),
      members.length > 1 && [" ", onlineBadge(online, members)],
      (state === "down" || state === "minority") && [" ", badge(state, "bad")],
    ],
  };

/**
 * @template {string} Name
 * @param {string} title @param {Name} field @param {boolean} [minor] @returns {Column<{ [_ in Name]?: number }>}
 */
export const countColumn = (title, field, minor) => ({
  title,
  sort: field,
  numeric: true,
  minor,
  cell: (row) => count(row[field]),
});

/** @param {string} title @param {string} event @param {boolean} [minor] @returns {Column<{ message_stats?: MessageStats }>} */
export const rateColumn = (title, event, minor = true) => ({
  title,
  sort: `message_stats.${event}_details.rate`,
  numeric: true,
  minor,
  cell: (row) => rate(row.message_stats && rateOf(row, event)),
});

/**
 * @template {string} Name
 * @param {string} title @param {Name} field Of `latency`. @param {boolean} [minor]
 * @returns {Column<{ latency?: Record<Name, number | null> }>}
 */
export const timeColumn = (title, field, minor = true) => ({
  title,
  sort: `latency.${field}`,
  numeric: true,
  minor,
  cell: (row) => micros(row.latency?.[field]),
});

/** Short names for the arguments that change how a queue or an exchange behaves. */
const ARGUMENT_BADGES = {
  "x-message-ttl": "TTL",
  "x-expires": "expires",
  "x-max-length": "max length",
  "x-max-length-bytes": "max bytes",
  "x-dead-letter-exchange": "DLX",
  "x-max-priority": "priority",
  "x-single-active-consumer": "single consumer",
  "x-deduplication-window": "de-duplication",
  "alternate-exchange": "alternate",
};

/** @param {Declared & Partial<Exchange & Queue>} object */
export function features(object) {
  const known = Object.entries(ARGUMENT_BADGES).filter(([name]) => name in object.arguments);
  return badges(
    badge(object.durable ? "durable" : "transient"),
    object.auto_delete && badge("auto-delete"),
    object.exclusive && badge("exclusive"),
    object.internal && badge("internal"),
    known.map(([name, text]) => badge(text, "plain", `${name}: ${literal(object.arguments[name])}`)),
    object.dead_letter_exchange_missing && badge("DLX missing", "warn"),
    object.alternate_exchange_missing && badge("alternate missing", "warn"),
    object.policy && badge(object.policy, "accent", "Policy"),
  );
}
