import { get, within } from "../common/api.js";
import { h } from "../common/dom.js";
import { count, millis, quoted } from "../common/format.js";
import { href } from "../common/links.js";
import { card, code, columns, facts, heading, note, stats } from "../common/parts.js";
import { percentileLines } from "../common/percentiles.js";
import { isOwn, may, session } from "../common/session.js";
import { BrokerHistory, TIMES } from "../common/timeline.js";
import { memoryCards, reactorTable, resources } from "./node-parts.js";

/** @import { Page } from "../common/page.js" */
/** @import { BrokerNode, Memory, Overview, Reactor } from "../common/types.js" */

/** @param {Page} page */
export function overview(page) {
  const history = new BrokerHistory(page);

  /** @returns {Promise<[Overview, (BrokerNode & { memory: Memory }) | undefined, Reactor[], void]>} */
  const load = () =>
    Promise.all([
      get(within("overview", page.vhost)),
      may("monitoring") ? get(["nodes", session.node], { memory: "true" }) : undefined,
      may("monitoring") ? get(["reactors"]) : [],
      history.load(page.vhost),
    ]);

  return page.live(load, ([broker, node, reactors]) => {
    const scope = page.vhost && ` in ${quoted(page.vhost)}`;
    return [
      heading("Overview", { above: page.vhost && `Virtual host ${quoted(page.vhost)}`, actions: history.spanChoice() }),
      totals(broker, page.vhost),
      broker.object_totals.queues === 0 && firstSteps(page),
      columns(
        card(`Message rates${scope}`, history.ratesChart()),
        card(`Queued messages${scope}`, history.depthChart()),
      ),
      node && [
        session.isCluster && note(`The rest is of ${node.name}. `, h("a", { href: href(["nodes"]) }, "See all nodes")),
        columns(
          card("Latency, socket to socket", history.chart("Latency", TIMES, percentileLines("socket_to_socket"))),
          card("Resources", resources(node)),
        ),
        columns(card("Reactors", reactorTable(reactors.filter(isOwn))), card("Broker", about(broker, node))),
        memoryCards(node.memory),
      ],
    ];
  });
}

/** @param {Overview} broker @param {string} vhost */
function totals({ object_totals: number, queue_totals: messages }, vhost) {
  /** @param {string} title @param {keyof Overview["object_totals"]} list @returns {[string, string, string]} */
  const objects = (title, list) => [title, count(number[list]), href([list], { vhost })];
  /** @param {string} title @param {keyof Overview["queue_totals"]} sort @returns {[string, string, string]} */
  const held = (title, sort) => [title, count(messages[sort]), href(["queues"], { vhost, sort, reverse: true })];
  return stats([
    objects("Connections", "connections"),
    objects("Channels", "channels"),
    objects("Exchanges", "exchanges"),
    objects("Queues", "queues"),
    objects("Consumers", "consumers"),
    held("Ready", "messages_ready"),
    held("Unacked", "messages_unacknowledged"),
    held("Delayed", "messages_delayed"),
  ]);
}

/** @param {Page} page */
function firstSteps({ vhost }) {
  const map = h("a", { href: href(["map"], { vhost }) }, "build a topology on the routing map");
  const definitions = may("administrator") && [
    ", or ",
    h("a", { href: href(["definitions"], { vhost }) }, "import RabbitMQ's definitions"),
  ];
  return h("p", { class: "callout" }, "There are no queues yet. Connect an AMQP client, or ", map, definitions, ".");
}

/** @param {Overview} broker @param {BrokerNode} node */
function about(broker, node) {
  const listeners = (broker.listeners ?? [])
    .filter(isOwn)
    .map(({ protocol, ip_address: address, port }) =>
      code(`${protocol} ${address.includes(":") ? `[${address}]` : address}:${port}`),
    );
  return facts([
    ["Name", broker.cluster_name],
    ["Version", `Leveret ${broker.product_version}`],
    ["Running for", millis(node.uptime)],
    ["Listens on", h("span", { class: "entries" }, listeners)],
  ]);
}
