// Loads what the map shows: a whole virtual host if it is small, and otherwise what lies around one object.

import { exists, firstPage, named } from "../common/api.js";
import { exchangeSegment } from "../common/links.js";

/** @import { Binding, Exchange, Explanation, Paged, Place, Queue } from "../common/types.js" */

/**
 * @typedef {object} Topology
 * @property {Exchange[]} exchanges
 * @property {Queue[]} queues
 * @property {Binding[]} bindings
 * @property {{ centre: Place, omitted: number }} [partial] With how many of the centre's neighbours are left out.
 */

const OBJECTS_MAX = 40;
const BINDINGS_MAX = 200;
/** How many of what feeds an object, and of what it feeds, the map shows for each step of its reach. */
const [SOURCES, DESTINATIONS] = [40, 12];
/** The API's pages hold no more sources than this gives. */
export const REACH_MAX = 12;

/**
 * @param {string} vhost @param {Place | undefined} centre @param {Explanation | undefined} route
 * @param {number} reach From 1, for how much to show around the centre. @returns {Promise<Topology>}
 */
export async function loadTopology(vhost, centre, route, reach) {
  /** @type {[Paged<Exchange>, Paged<Queue>]} */
  const [exchanges, queues] = await Promise.all([
    firstPage(["exchanges", vhost], OBJECTS_MAX, { sort: "name" }),
    firstPage(["queues", vhost], OBJECTS_MAX),
  ]);
  if (exchanges.total_count <= OBJECTS_MAX && queues.total_count <= OBJECTS_MAX) {
    /** @type {Paged<Binding>} */
    const bindings = await firstPage(["bindings", vhost], BINDINGS_MAX);
    if (bindings.total_count <= BINDINGS_MAX)
      return { exchanges: exchanges.items, queues: queues.items, bindings: bindings.items };
  }
  const own = exchanges.items.find(({ name }) => !isBuiltIn(name));
  return neighbourhood(vhost, centre ?? { kind: "exchange", name: own?.name ?? "" }, route, reach);
}

/** @param {string} name An exchange's. */
export const isBuiltIn = (name) => name === "" || name.startsWith("amq.");

/** The bindings with the first few neighbours, however many bindings each of those has. @param {string[]} path @param {number} most */
async function bindingsAt(path, most) {
  /** @type {[Paged<Binding>, Paged<Binding>]} */
  const [pairs, all] = await Promise.all([
    firstPage(path, most, { one_per_pair: true }),
    firstPage(path, BINDINGS_MAX),
  ]);
  const shown = new Set(pairs.items.map(pairId));
  const items = [...all.items.filter((binding) => shown.has(pairId(binding))), ...pairs.items];
  return { items, omitted: pairs.total_count - pairs.items.length };
}

/** What is one step from the centre. @param {string} vhost @param {Place} centre @param {number} reach */
async function neighbours(vhost, { kind, name }, reach) {
  if (!(await exists([`${kind}s`, vhost], name))) return { bindings: [], feeders: [], omitted: 0 };
  if (kind === "queue") {
    const { items, omitted } = await bindingsAt(["queues", vhost, name, "bindings"], SOURCES * reach);
    return { bindings: items, feeders: [], omitted };
  }
  const path = ["exchanges", vhost, exchangeSegment(name)];
  const [outgoing, incoming, feeders] = await Promise.all([
    bindingsAt([...path, "bindings", "source"], DESTINATIONS * reach),
    bindingsAt([...path, "bindings", "destination"], SOURCES * reach),
    /** @type {Promise<Paged<Place>>} */ (firstPage([...path, "feeders"], SOURCES * reach)),
  ]);
  const omitted = outgoing.omitted + incoming.omitted + feeders.total_count - feeders.items.length;
  return { bindings: [...outgoing.items, ...incoming.items], feeders: feeders.items, omitted };
}

/** @param {string} vhost @param {Place} centre @param {Explanation | undefined} route @param {number} reach @returns {Promise<Topology>} */
async function neighbourhood(vhost, centre, route, reach) {
  const { bindings: own, feeders, omitted } = await neighbours(vhost, centre, reach);
  const matched = route?.bindings.filter((binding) => binding.matched) ?? [];
  // A wide fan-out must not crowd out the way between the exchanges.
  const taken = [
    ...matched.filter((binding) => binding.destination_type === "exchange").slice(0, SOURCES * reach),
    ...matched.filter((binding) => binding.destination_type === "queue").slice(0, DESTINATIONS * reach),
  ];
  const bindings = [...new Map([...taken, ...own].map((binding) => [bindingId(binding), binding])).values()];

  /** @param {Place["kind"]} kind */
  const namesOf = (kind) => [
    ...[centre, ...feeders].filter((place) => place.kind === kind).map(({ name }) => name),
    ...bindings.filter((binding) => binding.destination_type === kind).map((binding) => binding.destination),
  ];
  /** @type {Queue[]} */
  const queues = await named(["queues", vhost], namesOf("queue"));
  /** @type {Exchange[]} */
  const exchanges = await named(
    ["exchanges", vhost],
    [
      ...namesOf("exchange"),
      ...bindings.map(({ source }) => source),
      ...queues.flatMap((queue) => queue.dead_letter_exchange ?? []),
      ...(route?.exchanges.slice(0, SOURCES * reach).map(({ name }) => name) ?? []),
    ],
  );
  const alternates = exchanges.flatMap((exchange) => exchange.alternate_exchange ?? []);
  const missing = alternates.filter((name) => !exchanges.some((known) => known.name === name));
  /** @type {Exchange[]} */
  const fallbacks = await named(["exchanges", vhost], missing);
  return { exchanges: [...exchanges, ...fallbacks], queues, bindings, partial: { centre, omitted } };
}

/** The same for all bindings between two objects. @param {Binding} binding */
export const pairId = (binding) => JSON.stringify([binding.source, binding.destination_type, binding.destination]);

/** @param {Binding} binding */
export const bindingId = (binding) => pairId(binding) + binding.properties_key;
