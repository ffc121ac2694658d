// Turns a topology, and the route of a message through it, into boxes and the edges between them.

import { brief, exchangeName, literal, plural, rate, visible } from "../common/format.js";
import { rateOf } from "../common/types.js";
import { bindingId, isBuiltIn, pairId } from "./topology.js";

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
 * @property {boolean} [missing] It is named as a dead-letter or alternate exchange, and does not exist.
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
    ...bindingEdges(declared, exchanges, route),
    ...(outcomes.has("") && selected !== "exchange:"
      ? [...reached].map((name) => edge("binding", "exchange:", `queue:${name}`, visible(name), true))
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
  const missing = new Set([
    ...exchanges.flatMap((it) => (it.alternate_exchange_missing ? (it.alternate_exchange ?? []) : [])),
    ...queues.flatMap((it) => (it.dead_letter_exchange_missing ? (it.dead_letter_exchange ?? []) : [])),
  ]);
  const boxes = [
    ...exchanges
      .filter(({ name }) => !isBuiltIn(name) || outcomes.has(name) || wanted.has(`exchange:${name}`))
      .map((exchange) => exchangeBox(exchange, outcomes.get(exchange.name))),
    ...[...missing].map(missingBox),
    ...queues.toSorted((a, b) => a.name.localeCompare(b.name)).map((queue) => queueBox(queue, reached.has(queue.name))),
    ...consumed.map((queue) => consumersBox(queue, reached.has(queue.name))),
  ];
  const present = new Set(boxes.map(({ id }) => id));
  return { boxes, edges: edges.filter(({ from, to }) => from !== to && present.has(from) && present.has(to)) };
}

/** @param {Edge["kind"]} kind @param {string} from @param {string} to @param {string} label @param {boolean} lit @returns {Edge} */
const edge = (kind, from, to, label, lit) => ({ kind, from, to, label, lit });

/** One edge for all the bindings between two boxes. If some match, it names only those. @param {Binding[]} bindings @param {Exchange[]} exchanges @param {Explanation} [route] */
function bindingEdges(bindings, exchanges, route) {
  const types = new Map(
    exchanges.map((it) => [it.name, it.type === "x-delayed-message" ? it.arguments["x-delayed-type"] : it.type]),
  );
  const matched = new Set(route?.bindings.filter((binding) => binding.matched).map(bindingId));
  const bundles = Map.groupBy(bindings, pairId);
  return [...bundles.values()].map((bundle) => {
    const taken = bundle.filter((binding) => matched.has(bindingId(binding)));
    const [{ source, destination_type: type, destination }] = bundle;
    const conditions = (taken.length > 0 ? taken : bundle).map((binding) => condition(binding, types.get(source)));
    const label = conditions.filter(Boolean).join(", ");
    return edge("binding", `exchange:${source}`, `${type}:${destination}`, label, taken.length > 0);
  });
}

/** What the exchange looks at, which is not always the key. @param {Binding} binding @param {unknown} type The source's. */
function condition({ routing_key: key, arguments: table }, type) {
  if (type === "fanout") return "";
  if (type !== "headers") return visible(key);
  const match = String(table["x-match"] ?? "all");
  const counts = (/** @type {string} */ name) =>
    name !== "x-match" && (match.endsWith("-with-x") || !name.startsWith("x-"));
  const terms = Object.entries(table)
    .filter(([name]) => counts(name))
    .map(([name, value]) => (value === null ? visible(name) : `${visible(name)}=${literal(value)}`));
  return match.startsWith("any") ? terms.join(" | ") || "nothing" : terms.join(" & ") || "everything";
}

/** @param {string} name @returns {Box} */
const missingBox = (name) => ({
  id: `exchange:${name}`,
  kind: "exchange",
  title: visible(name),
  detail: "does not exist",
  rate: "",
  lit: false,
  missing: true,
});

/** @param {Exchange} exchange @param {string | undefined} outcome @returns {Box} */
const exchangeBox = (exchange, outcome) => ({
  id: `exchange:${exchange.name}`,
  kind: "exchange",
  title: exchangeName(exchange.name),
  detail: outcome === "unmatched" ? "nothing matches" : `${exchange.type}${exchange.internal ? ", internal" : ""}`,
  rate: flow(rateOf(exchange, "publish_in")),
  lit: outcome !== undefined,
  stuck: outcome === "unmatched",
});

/** @param {Queue} queue @param {boolean} lit @returns {Box} */
const queueBox = (queue, lit) => ({
  id: `queue:${queue.name}`,
  kind: "queue",
  title: visible(queue.name),
  detail: `${brief(queue.messages_ready)} ready${queue.messages_delayed > 0 ? `, ${brief(queue.messages_delayed)} delayed` : ""}`,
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
