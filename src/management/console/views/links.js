// Shovels, federation links and their upstreams.

import { vhostField } from "../actions/declare.js";
import { ApiError, get, put, refuseIfTaken, remove, within } from "../common/api.js";
import { vhostColumn } from "../common/columns.js";
import { latest, withEdits } from "../common/edit.js";
import { choiceField, combined, fieldRow, newNameField, tableField, textField } from "../common/fields.js";
import { confirm, openForm } from "../common/form.js";
import { count, exchangeName, quoted, visible } from "../common/format.js";
import { filterBar, filterOf, shortList } from "../common/list.js";
import { badge, button, card, caution, code, empty, entries, heading, muted, note } from "../common/parts.js";
import { homeVhost, may, session } from "../common/session.js";
import { table } from "../common/table.js";

/** @import { Page } from "../common/page.js" */
/** @import { Table } from "../common/types.js" */

/**
 * @typedef {{ vhost: string, node: string, forwarded: number }} Link
 * @typedef {Link & { name: string, state: string, reason?: string, src_uri?: string, src_queue?: string,
 *   src_exchange?: string, dest_uri?: string, dest_queue?: string, dest_exchange?: string }} Shovel
 * @typedef {Link & { id: string, type: "exchange" | "queue", exchange?: string, queue?: string, upstream: string,
 *   uri: string, status: string, error?: string }} Federation
 * @typedef {{ vhost: string, name: string, value: Table }} Parameter
 */

/**
 * The component of a parameter, with the keys that its form has fields for. Those of URIs are needed.
 * @typedef {{ component: string, noun: string, rows: [key: string, label: string][][] }} Kind
 */

/** @type {Kind} */
const SHOVEL = {
  component: "shovel",
  noun: "shovel",
  rows: [
    [["src-uri", "Source URI"]],
    [
      ["src-queue", "Source queue"],
      ["src-exchange", "Or source exchange"],
      ["src-exchange-key", "Binding key"],
    ],
    [["dest-uri", "Destination URI"]],
    [
      ["dest-queue", "Destination queue"],
      ["dest-exchange", "Or destination exchange"],
      ["dest-exchange-key", "Routing key"],
    ],
  ],
};
/** @type {Kind} */
const UPSTREAM = {
  component: "federation-upstream",
  noun: "upstream",
  rows: [
    [["uri", "URI"]],
    [
      ["exchange", "Exchange there, if its name differs"],
      ["queue", "Queue there, if its name differs"],
    ],
  ],
};

/** @param {Page} page */
export function links(page) {
  const filter = () => filterOf(page);
  const upstreams = within("federation-upstream", page.vhost);
  const load = () =>
    Promise.all([
      shortList(page, "shovels", within("shovels", page.vhost), shovelTable(page), filter()),
      shortList(page, "links", within("federation-links", page.vhost), federationTable(page), filter()),
      may("policymaker") && shortList(page, "upstreams", ["parameters", ...upstreams], upstreamTable(page), filter()),
    ]);
  /** @param {Kind} kind @param {string} style */
  const adder = (kind, style) =>
    may("policymaker") && button(`Add ${kind.noun}`, () => save(kind, homeVhost(page)), style);
  return [
    heading("Links", { actions: adder(SHOVEL, "primary") }),
    filterBar(page, "links"),
    page.live(load, ([shovels, federation, parameters]) => [
      card("Shovels", shovels || empty("No shovels", "A shovel moves messages to another queue, vhost or broker.")),
      card("Federation links", federation || note("None. A policy makes an exchange or a queue draw on upstreams.")),
      may("policymaker") &&
        card("Upstreams", parameters || note("None. An upstream is a broker to draw on."), adder(UPSTREAM, "small")),
    ]),
  ];
}

/** @param {string} name @param {string} [reason] */
function stateCell(name, reason) {
  const tone = name === "running" ? "good" : name === "terminated" || name === "error" ? "bad" : "warn";
  return [badge(name, tone), reason && [" ", muted(reason)]];
}

/** @param {string} [uri] @param {string} [queue] @param {string} [exchange] */
const end = (uri, queue, exchange) => [
  queue ? visible(queue) : exchange !== undefined && `exchange ${exchangeName(exchange)}`,
  uri && [" ", code(uri)],
];

const sharedColumns = () => [
  { title: "Forwarded", numeric: true, minor: true, cell: (/** @type {Link} */ link) => count(link.forwarded) },
  session.isCluster && { title: "Node", minor: true, cell: (/** @type {Link} */ link) => muted(link.node) },
];

/** @param {string} name @param {string[]} path */
function restarter(name, path) {
  const restart = async () => {
    await remove([...path, "restart"]);
    return `Restarted ${quoted(name)}`;
  };
  return button("Restart", () => confirm("Restart", "link", name, "It connects again.", restart), "small quiet");
}

/** @param {Kind} kind @param {string} vhost */
const listOf = (kind, vhost) => (kind === SHOVEL ? ["shovels", vhost] : ["parameters", kind.component, vhost]);

/** @param {Kind} kind @param {string} vhost @param {string} name @returns {Promise<Parameter>} */
async function loadParameter(kind, vhost, name) {
  await latest(listOf(kind, vhost), name);
  try {
    return await get(["parameters", kind.component, vhost, name]);
  } catch (error) {
    // A list has no passwords, and another policymaker's parameter cannot be read, though it can be replaced.
    if (error instanceof ApiError && [401, 404].includes(error.status)) return { vhost, name, value: {} };
    throw error;
  }
}

/** @param {Kind} kind @param {{ vhost: string, name: string }} parameter */
function controls(kind, { vhost, name }) {
  const path = ["parameters", kind.component, vhost, name];
  const consequence = "A queue that it has made for an exchange's messages is deleted too, with what waits there.";
  const destroy = async () => {
    await remove(path);
    return `Deleted ${quoted(name)}`;
  };
  const edit = async () => save(kind, vhost, await loadParameter(kind, vhost, name));
  return [
    button("Edit", edit, "small quiet"),
    button("Delete", () => confirm("Delete", kind.noun, name, consequence, destroy), "small quiet"),
  ];
}

/** @param {Page} page */
const shovelTable = (page) => (/** @type {Shovel[]} */ rows) =>
  table(
    [
      { title: "Name", cell: (shovel) => shovel.name },
      vhostColumn(page),
      { title: "State", cell: (shovel) => stateCell(shovel.state, shovel.reason) },
      { title: "From", minor: true, cell: (it) => end(it.src_uri, it.src_queue, it.src_exchange) },
      { title: "To", minor: true, cell: (it) => end(it.dest_uri, it.dest_queue, it.dest_exchange) },
      ...sharedColumns(),
      may("policymaker") && {
        title: "Actions",
        control: true,
        cell: (it) => [
          it.state !== "paused" && restarter(it.name, ["shovels", "vhost", it.vhost, it.name]),
          controls(SHOVEL, it),
        ],
      },
    ],
    rows,
    { key: (shovel) => [shovel.vhost, shovel.name, shovel.node] },
  );

/** @param {Page} page */
const federationTable = (page) => (/** @type {Federation[]} */ rows) =>
  table(
    [
      { title: "For", cell: (link) => `${link.type} ${visible(link[link.type] ?? "")}` },
      vhostColumn(page),
      { title: "State", cell: (link) => stateCell(link.status, link.error) },
      { title: "Upstream", minor: true, cell: (link) => end(link.uri, link.upstream) },
      ...sharedColumns(),
      may("policymaker") && {
        title: "Actions",
        control: true,
        cell: (it) =>
          it.status !== "paused" &&
          restarter(it[it.type] ?? it.id, ["federation-links", "vhost", it.vhost, it.id, it.node]),
      },
    ],
    rows,
    { key: (link) => [link.id, link.node] },
  );

/** @param {Page} page */
const upstreamTable = (page) => (/** @type {Parameter[]} */ rows) =>
  table(
    [
      { title: "Name", cell: (upstream) => upstream.name },
      vhostColumn(page),
      { title: "Settings", cell: (upstream) => entries(upstream.value) },
      { title: "Actions", control: true, cell: (upstream) => controls(UPSTREAM, upstream) },
    ],
    rows,
    { key: (upstream) => [upstream.vhost, upstream.name] },
  );

/** @param {Kind} kind @param {string} home @param {Parameter} [old] */
function save(kind, home, old) {
  const { "ack-mode": ackMode, ...rest } = old?.value ?? {};
  const vhost = vhostField(home);
  const name = newNameField("Name");
  const hint = "As in amqps://user:password@host/vhost, or amqp:///vhost for this broker. Put spaces between several.";
  const rows = kind.rows.map((row) =>
    row.map(([key, label]) => {
      const isUri = key.endsWith("uri");
      const value = [rest[key] ?? []].flat().join(" ");
      // An empty name means the default exchange, which an empty field could not say.
      if (value !== "") delete rest[key];
      return { key, isUri, field: textField(label, { value, ...(isUri && { required: true, hint }) }) };
    }),
  );
  const acks = choiceField("Acknowledge", ["on-confirm", "on-publish", "no-ack"], {
    value: String(ackMode ?? "on-confirm"),
    hint: "Only on-confirm loses nothing.",
  });
  const others = tableField("Other settings", "setting", rest);
  const read = () => {
    /** @type {Table} */
    const value = { "ack-mode": acks.read() };
    for (const { key, isUri, field } of rows.flat().filter((it) => it.field.read() !== "")) {
      const parts = isUri ? field.read().trim().split(/\s+/) : [field.read()];
      value[key] = parts.length === 1 ? parts[0] : parts;
    }
    return combined(others.read(), value);
  };
  const opened = read();
  const isUnreadable = old !== undefined && Object.keys(old.value).length === 0;
  const warning = caution(isUnreadable && "You may not read its settings, so saving replaces all of them.");
  const advice = note("It takes effect at once, also if it was paused.");
  openForm(old ? `Edit ${visible(old.name)}` : `Add ${kind === SHOVEL ? "a" : "an"} ${kind.noun}`, {
    fields: [
      { node: warning },
      !old && fieldRow(name, vhost),
      ...rows.map((row) => fieldRow(...row.map((it) => it.field))),
      acks,
      others,
      { node: advice },
    ],
    submit: "Save",
    async run() {
      if (!old) await refuseIfTaken(listOf(kind, vhost.read()), name.read());
      const value = old ? withEdits((await loadParameter(kind, old.vhost, old.name)).value, opened, read()) : read();
      await put(["parameters", kind.component, old?.vhost ?? vhost.read(), old?.name ?? name.read()], { value });
      return `Saved ${quoted(old?.name ?? name.read())}`;
    },
  });
}
