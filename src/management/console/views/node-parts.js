// What the overview and a node's page both show of a node.

import { h } from "../common/dom.js";
import { bytes, count, micros, percent, visible } from "../common/format.js";
import { href } from "../common/links.js";
import { card, columns, meter, muted } from "../common/parts.js";
import { isOwn } from "../common/session.js";
import { table } from "../common/table.js";

/** @import { BrokerNode, Memory, Reactor } from "../common/types.js" */

/** @param {string} label @param {string} value @param {string} bound @param {number} share @param {boolean} [alarm] */
const gauge = (label, value, bound, share, alarm) =>
  h(
    "div",
    {},
    h("span", {}, label),
    h("span", {}, h("strong", {}, value), muted(bound)),
    meter(label, alarm ? 1 : share),
  );

/** @param {BrokerNode} node */
export function resources(node) {
  return h(
    "div",
    { class: "gauges" },
    gauge(
      "Memory",
      bytes(node.mem_used),
      ` used, alarm at ${bytes(node.mem_limit)}`,
      node.mem_used / node.mem_limit,
      node.mem_alarm,
    ),
    gauge(
      "Disk",
      bytes(node.disk_free),
      ` free, alarm at ${bytes(node.disk_free_limit)}`,
      node.disk_free_limit / node.disk_free,
      node.disk_free_alarm,
    ),
    gauge("File descriptors", count(node.fd_used), ` of ${count(node.fd_total)}`, node.fd_used / node.fd_total),
  );
}

/** The accounts that hold anything, largest first. @param {Memory} memory */
function accountTable({ accounts, total }) {
  const rows = Object.entries(accounts).filter(([, size]) => size > 0);
  return table(
    [
      { title: "Account", cell: ([name]) => name.replaceAll("_", " ") },
      {
        title: "Share",
        cell: ([name, size]) =>
          h("span", { class: "load" }, meter(name, size / total.rss, "accent"), percent(size / total.rss)),
      },
      { title: "Size", numeric: true, cell: ([, size]) => bytes(size) },
    ],
    rows.toSorted(([, one], [, other]) => other - one),
  );
}

/** @param {Memory} memory */
function holderTable({ largest_queues: queues, largest_connections: connections }) {
  const rows = [
    ...queues.map((it) => ({ ...it, kind: it.delayed_exchange ? "Exchange" : "Queue", detail: it.vhost })),
    ...connections.map((it) => ({ ...it, kind: "Connection", detail: it.user })),
  ];
  if (rows.length === 0) return muted("There are no connections, and no queue holds messages.");
  return table(
    [
      { title: "Kind", minor: true, cell: (row) => row.kind },
      { title: "Name", cell: (row) => [visible(row.name), row.detail !== null && muted(` · ${visible(row.detail)}`)] },
      { title: "Size", numeric: true, cell: (row) => bytes(row.memory) },
    ],
    rows.toSorted((one, other) => other.memory - one.memory),
  );
}

/** @param {Reactor[]} reactors */
export function reactorTable(reactors) {
  return table(
    [
      {
        title: "Reactor",
        cell: ({ reactor, core, node }) => [
          isOwn({ node })
            ? h("a", { href: href(["latency"], { reactor }) }, `Reactor ${reactor}`)
            : `Reactor ${reactor}`,
          core !== null && muted(` · core ${core}`),
        ],
      },
      { title: "Busy", cell: (row) => h("span", { class: "load" }, meter("Busy", row.busy), percent(row.busy)) },
      { title: "Connections", numeric: true, minor: true, cell: (row) => count(row.connections) },
      { title: "Queues", numeric: true, minor: true, cell: (row) => count(row.queues) },
      { title: "Turn p99", numeric: true, cell: (row) => micros(row.turn?.p99) },
    ],
    reactors,
  );
}

/** @param {Memory} memory */
export const memoryCards = (memory) =>
  columns(card("Memory in use", accountTable(memory)), card("Largest holders of memory", holderTable(memory)));
