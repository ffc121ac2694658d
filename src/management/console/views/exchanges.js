import { bind, bindingTable } from "../actions/bindings.js";
import { declareExchange } from "../actions/declare.js";
import { deleteExchange } from "../actions/destroy.js";
import { fallbackLink, missingText } from "../actions/fallback.js";
import { publish } from "../actions/publish.js";
import { within } from "../common/api.js";
import { features, rateColumn, vhostColumn } from "../common/columns.js";
import { exchangeName } from "../common/format.js";
import { exchangeLink, go, policyLink, queueLink } from "../common/links.js";
import { pagedList, shortList } from "../common/list.js";
import { button, card, caution, columns, crumbs, empty, entries, facts, heading, note } from "../common/parts.js";
import { peekCard } from "../common/peek.js";
import { homeVhost } from "../common/session.js";
import { table } from "../common/table.js";
import { RATES, Watch } from "../common/timeline.js";
import { rateOf } from "../common/types.js";

/** @import { Page } from "../common/page.js" */
/** @import { Binding, Exchange, Place } from "../common/types.js" */

/** @param {Page} page */
export function exchangeList(page) {
  return [
    heading("Exchanges", { actions: button("Add exchange", () => declareExchange(homeVhost(page)), "primary") }),
    pagedList(page, {
      noun: "exchanges",
      path: within("exchanges", page.vhost),
      key: (/** @type {Exchange} */ exchange) => [exchange.vhost, exchange.name],
      columns: [
        { title: "Name", sort: "name", cell: (exchange) => exchangeLink(exchange.vhost, exchange.name) },
        vhostColumn(page),
        { title: "Type", sort: "type", cell: (exchange) => exchange.type },
        { title: "Features", minor: true, cell: features },
        rateColumn("In", "publish_in", false),
        rateColumn("Out", "publish_out"),
      ],
      whenEmpty: () => empty("No exchanges", "Ask an administrator for permissions in a virtual host."),
    }),
  ];
}

/** @param {Page} page @param {string} vhost @param {string} segment */
export function exchangePage(page, vhost, segment) {
  const name = segment === "amq.default" ? "" : segment;
  const path = ["exchanges", vhost, segment];
  /** @type {Watch<Exchange>} */
  const watch = new Watch(page);
  const delayed = peekCard(page, vhost, path, { delayed: "Delayed" }).node;

  /** @param {"source" | "destination"} ownEnd @param {"source" | "destination"} otherEnd */
  const bindings = (ownEnd, otherEnd) =>
    name &&
    shortList(page, ownEnd, [...path, "bindings", ownEnd], (/** @type {Binding[]} */ rows) =>
      bindingTable(rows, [otherEnd]),
    );
  const feeders = () =>
    shortList(page, "feeders", [...path, "feeders"], (/** @type {Place[]} */ rows) => feederTable(vhost, rows));
  const load = () =>
    Promise.all([watch.load(path), bindings("source", "destination"), bindings("destination", "source"), feeders()]);

  const content = page.live(load, ([exchange, outgoing, incoming, fallingBack]) => [
    exchange.alternate_exchange_missing && caution(missingText("alternate", exchange.alternate_exchange ?? "")),
    columns(
      card(
        "Message rates",
        watch.chart("Message rates", RATES, {
          In: (seen) => rateOf(seen, "publish_in"),
          Out: (seen) => rateOf(seen, "publish_out"),
        }),
        watch.spanChoice(),
      ),
      card("Settings", settings(exchange)),
    ),
    name
      ? card(
          "Bindings",
          outgoing || empty("No bindings", "Bind a queue, and it gets the messages that match."),
          button("Add binding", () => bind(vhost, { source: name }), "small"),
        )
      : card("Bindings", note("The default exchange sends each message to the queue that its routing key names.")),
    (incoming || fallingBack) && card("Fed by", [incoming, fallingBack]),
    exchange.type === "x-delayed-message" && delayed,
  ]);
  return [heading(exchangeName(name), { above: crumbs("Exchanges", vhost), actions: actions(vhost, name) }), content];
}

/** @param {string} vhost @param {Place[]} feeders */
const feederTable = (vhost, feeders) =>
  table(
    [
      { title: "From", cell: ({ kind, name }) => (kind === "queue" ? queueLink : exchangeLink)(vhost, name) },
      { title: "With", cell: ({ kind }) => (kind === "queue" ? "dead letters" : "what matches no binding") },
    ],
    feeders,
  );

/** @param {string} vhost @param {string} name */
function actions(vhost, name) {
  return [
    button("Show on map", () => go(["map"], { vhost, selected: `exchange:${name}`, exchange: name || "amq.default" })),
    name && !name.startsWith("amq.") && button("Delete", () => deleteExchange(vhost, name), "danger"),
    button("Publish", () => publish(vhost, name), "primary"),
  ];
}

/** @param {Exchange} exchange */
function settings(exchange) {
  const { vhost, policy, alternate_exchange: alternate } = exchange;
  return facts([
    ["Type", exchange.type],
    ["Features", features(exchange)],
    ["Arguments", entries(exchange.arguments)],
    ["Policy", policy ? policyLink(vhost, policy) : null],
    [
      "Alternate exchange",
      typeof alternate === "string" ? fallbackLink(vhost, alternate, exchange.alternate_exchange_missing) : null,
    ],
  ]);
}
