import { request } from "../common/api.js";
import { countColumn, nodeColumn, vhostColumn } from "../common/columns.js";
import { textField } from "../common/fields.js";
import { openForm } from "../common/form.js";
import { brief, bytes, count, literal, moment, visible } from "../common/format.js";
import { isNumber } from "../common/json.js";
import { connectionLink, go } from "../common/links.js";
import { pagedList, shortList } from "../common/list.js";
import {
  badge,
  button,
  card,
  columns,
  crumbs,
  empty,
  entries,
  facts,
  heading,
  muted,
  note,
  state,
} from "../common/parts.js";
import { may, session } from "../common/session.js";
import { table } from "../common/table.js";
import { Watch } from "../common/timeline.js";
import { channelColumns } from "./channels.js";

/** @import { Figure } from "../common/format.js" */
/** @import { Page } from "../common/page.js" */
/** @import { Channel, Connection } from "../common/types.js" */

/** @param {Figure} value */
const throughput = (value) => `${bytes(value ?? 0)}/s`;

/** What the client calls itself. @param {Connection} connection */
const clientName = ({ client_properties: client }) => literal(client.connection_name ?? client.product) ?? "";

/** @param {Page} page */
export function connectionList(page) {
  return [
    heading("Connections"),
    pagedList(page, {
      noun: "connections",
      path: page.vhost ? ["vhosts", page.vhost, "connections"] : ["connections"],
      key: (/** @type {Connection} */ connection) => connection.name,
      columns: [
        {
          title: "From",
          sort: "name",
          cell: (row) => [
            connectionLink(row.name, `${row.peer_host}:${row.peer_port}`),
            row.ssl && [" ", badge("TLS")],
          ],
        },
        { title: "Client", sort: "client_properties.connection_name", cell: clientName },
        vhostColumn(page),
        nodeColumn(),
        { title: "User", sort: "user", minor: true, cell: (row) => row.user },
        { title: "State", sort: "state", cell: (row) => state(row.state) },
        countColumn("Channels", "channels", true),
        {
          title: "From client",
          sort: "recv_oct_details.rate",
          numeric: true,
          minor: true,
          cell: (row) => throughput(row.recv_oct_details?.rate),
        },
        {
          title: "To client",
          sort: "send_oct_details.rate",
          numeric: true,
          minor: true,
          cell: (row) => throughput(row.send_oct_details?.rate),
        },
        {
          title: "Since",
          sort: "connected_at",
          numeric: true,
          minor: true,
          cell: (row) => muted(moment(row.connected_at)),
        },
      ],
      whenEmpty: () => empty("No connections", "Point any AMQP 0-9-1 client at the broker, and it shows up here."),
    }),
  ];
}

/** @param {Page} page @param {string} name */
export function connectionPage(page, name) {
  const path = ["connections", name];
  /** @type {Watch<Connection>} */
  const watch = new Watch(page);
  const load = async () => ({
    connection: await watch.load(path),
    channels: await shortList(page, "channels", [...path, "channels"], (/** @type {Channel[]} */ rows) =>
      table(channelColumns(), rows, { key: (row) => row.name }),
    ),
  });
  return page.live(load, ({ connection, channels }) => {
    const mayClose = may("administrator") || connection.user === session.user.name;
    const traffic = watch.chart(
      "Traffic",
      { format: throughput, formatTick: brief },
      {
        "From client": (seen) => seen.recv_oct_details?.rate ?? 0,
        "To client": (seen) => seen.send_oct_details?.rate ?? 0,
      },
    );
    return [
      heading(name, {
        above: crumbs("Connections", connection.vhost),
        actions: mayClose && button("Close connection", () => close(name), "danger"),
      }),
      columns(card("Traffic in bytes", traffic, watch.spanChoice()), card("Details", details(connection))),
      card("Channels", channels || note("The client has no channel open.")),
      card(
        "Client properties",
        facts(Object.entries(connection.client_properties).map(([key, value]) => [key, property(value)])),
      ),
    ];
  });
}

/** @param {unknown} value */
const property = (value) => (value instanceof Object && !isNumber(value) ? entries({ ...value }) : literal(value));

/** @param {Connection} connection */
function details(connection) {
  return facts([
    ["State", state(connection.state)],
    ["User", [visible(connection.user), muted(` by ${connection.auth_mechanism}`)]],
    ["Protocol", `${connection.protocol}${connection.ssl ? " over TLS" : ""}`],
    ["Connected", moment(connection.connected_at)],
    ["Heartbeat", connection.timeout ? `${connection.timeout} s` : "off"],
    ["Largest frame", bytes(connection.frame_max)],
    ["Most channels", count(connection.channel_max)],
    ["Node", session.isCluster && connection.node],
    ["Reactor", connection.reactor],
  ]);
}

/** @param {string} name */
function close(name) {
  const hint =
    "The client is told this. Its unacked messages go back to their queues, and its exclusive queues are deleted.";
  // It travels in an HTTP header.
  const reason = textField("Reason", {
    value: "Closed from the console",
    pattern: "[ -~]*",
    title: "ASCII characters only",
    hint,
  });
  openForm("Close this connection?", {
    fields: [reason],
    submit: "Close connection",
    danger: true,
    async run() {
      await request("DELETE", ["connections", name], { headers: { "X-Reason": reason.read() } });
      go(["connections"]);
      return "Closed the connection";
    },
  });
}
