// Turns a topology, and the route of a message through it, into boxes and the edges between them.

import { brief, exchangeName, literal, plural, rate } from "../common/format.js";
import { rateOf } from "../common/types.js";
import { bindingId, isBuiltIn } from "./topology.js";

/** @import { Binding, Exchange, Explanation, Queue } from "../common/types.js" */
/** @import { Topology } from "./topology.js" */

/**
 * @typedef {object} Box
 * @property {string} id Its kind, a colon and its name.
 * @property {"exchange" | "queue" | "consumers"} kind
 * @property {string} title
 * @property {string} detail
 * @property {string} rate
 * @property {boolean} lit The message passes it.
 * @property {boolean} [stuck] The message gets no further.
 */

/**
 * @typedef {object} Edge
 * @property {"binding" | "alternate" | "dead-letter" | "delivery"} kind
 * @property {string} from
 * @property {string} to
 * @property {string} label
 * @property {boolean} lit
 */

/** @typedef {{ boxes: Box[], edges: Edge[] }} Graph */

/** @param {number} perSecond */
const flow = (perSecond) => (perSecond >= 1000 ? `${brief(perSecond)}/s` : perSecond > 0 ? rate(perSecond) : "");

/** @param {Topology} topology @param {Explanation | undefined} route @param {string | undefined} selected @returns {Graph} */
export function graphOf({ exchanges, queues, bindings }, route, selected) {
  const reached = new Set(route?.queues);
  const outcomes = new Map(route?.exchanges.map(({ name, outcome }) => [name, outcome]));
  const consumed = queues.filter((queue) => queue.consumers > 0);

  // Every queue is bound to the default exchange, which would bury the rest.
  const declared = bindings.filter(({ source }) => source !== "" || selected === "exchange:");
  const edges = [
    ...bindingEdges(declared, route),
    ...(outcomes.has("") && selected !== "exchange:"
      ? [...reached].map((name) => edge("binding", "exchange:", `queue:${name}`, name, true))
      : []),
    ...exchanges.flatMap(({ name, alternate_exchange: to }) =>
      typeof to === "string"
        ? edge("alternate", `exchange:${name}`, `exchange:${to}`, "if unmatched", outcomes.get(name) === "alternate")
        : [],
    ),
    ...queues.flatMap(({ name, dead_letter_exchange: to }) =>
      typeof to === "string" ? edge("dead-letter", `queue:${name}`, `exchange:${to}`, "dead letters", false) : [],
    ),
    ...consumed.map(({ name }) => edge("delivery", `queue:${name}`, `consumers:${name}`, "", reached.has(name))),
  ];

  const wanted = new Set([selected, ...edges.flatMap(({ from, to }) => [from, to])]);
  const boxes = [
    ...exchanges
      .filter(({ name }) => !isBuiltIn(name) || outcomes.has(name) || wanted.has(`exchange:${name}`))
      .map((exchange) => exchangeBox(exchange, outcomes.get(exchange.name))),
    ...queues.toSorted((a, b) => a.name.localeCompare(b.name)).map((queue) => queueBox(queue, reached.has(queue.name))),
    ...consumed.map((queue) => consumersBox(queue, reached.has(queue.name))),
  ];
  const present = new Set(boxes.map(({ id }) => id));
  return { boxes, edges: edges.filter(({ from, to }) => from !== to && present.has(from) && present.has(to)) };
}

/** @param {Edge["kind"]} kind @param {string} from @param {string} to @param {string} label @param {boolean} lit @returns {Edge} */
const edge = (kind, from, to, label, lit) => ({ kind, from, to, label, lit });

/** One edge for all the bindings between two boxes. If some match, it names only those. @param {Binding[]} bindings @param {Explanation} [route] */
function bindingEdges(bindings, route) {
  const matched = new Set(route?.bindings.filter((binding) => binding.matched).map(bindingId));
  const bundles = Map.groupBy(bindings, (it) => JSON.stringify([it.source, it.destination_type, it.destination]));
  return [...bundles.values()].map((bundle) => {
    const taken = bundle.filter((binding) => matched.has(bindingId(binding)));
    const label = (taken.length > 0 ? taken : bundle).map(condition).filter(Boolean).join(", ");
    const [{ source, destination_type: type, destination }] = bundle;
    return edge("binding", `exchange:${source}`, `${type}:${destination}`, label, taken.length > 0);
  });
}

/** @param {Binding} binding */
function condition({ routing_key: key, arguments: table }) {
  const headers = Object.entries(table).filter(([name]) => name !== "x-match");
  const joint = String(table["x-match"]).startsWith("any") ? " | " : " & ";
  return key || headers.map(([name, value]) => `${name}=${literal(value)}`).join(joint);
}

/** @param {Exchange} exchange @param {string | undefined} outcome @returns {Box} */
const exchangeBox = (exchange, outcome) => ({
  id: `exchange:${exchange.name}`,
  kind: "exchange",
  title: exchangeName(exchange.name),
  detail: outcome === "unmatched" ? "nothing matches" : exchange.type,
  rate: flow(rateOf(exchange, "publish_in")),
  lit: outcome !== undefined,
  stuck: outcome === "unmatched",
});

/** @param {Queue} queue @param {boolean} lit @returns {Box} */
const queueBox = (queue, lit) => ({
  id: `queue:${queue.name}`,
  kind: "queue",
  title: queue.name,
  detail: `${brief(queue.messages_ready)} ready`,
  rate: flow(rateOf(queue, "publish")),
  lit,
});

/** @param {Queue} queue @param {boolean} lit @returns {Box} */
const consumersBox = (queue, lit) => ({
  id: `consumers:${queue.name}`,
  kind: "consumers",
  title: plural(queue.consumers, "consumer"),
  detail: "",
  rate: flow(rateOf(queue, "deliver_get")),
  lit,
});
