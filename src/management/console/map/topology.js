// Loads what the map shows: a whole virtual host if it is small, and otherwise what lies around one object.

import { firstPage, named } from "../common/api.js";
import { exchangeSegment } from "../common/links.js";

/** @import { Binding, Exchange, Explanation, Paged, Queue } from "../common/types.js" */

/** @typedef {{ kind: "exchange" | "queue", name: string }} Place */

/**
 * @typedef {object} Topology
 * @property {Exchange[]} exchanges
 * @property {Queue[]} queues
 * @property {Binding[]} bindings
 * @property {{ centre: Place, omitted: number }} [partial] With how many of the centre's bindings are left out.
 */

const OBJECTS_MAX = 40;
const BINDINGS_MAX = 200;
const NEIGHBOURS_MAX = 12;

/** @param {string} vhost @param {Place | undefined} centre @param {Explanation | undefined} route @returns {Promise<Topology>} */
export async function loadTopology(vhost, centre, route) {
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
  return neighbourhood(vhost, centre ?? { kind: "exchange", name: own?.name ?? "" }, route);
}

/** @param {string} name An exchange's. */
export const isBuiltIn = (name) => name === "" || name.startsWith("amq.");

/** @param {string} vhost @param {Place} centre @param {Explanation | undefined} route @returns {Promise<Topology>} */
async function neighbourhood(vhost, centre, route) {
  const paths =
    centre.kind === "queue"
      ? [["queues", vhost, centre.name, "bindings"]]
      : ["source", "destination"].map((end) => ["exchanges", vhost, exchangeSegment(centre.name), "bindings", end]);
  const exists = (await named([`${centre.kind}s`, vhost], [centre.name])).length > 0;
  /** @type {Paged<Binding>[]} */
  const pages = exists ? await Promise.all(paths.map((path) => firstPage(path, NEIGHBOURS_MAX))) : [];
  const taken = route?.bindings.filter(({ matched }) => matched).slice(0, NEIGHBOURS_MAX) ?? [];
  const all = [...taken, ...pages.flatMap(({ items }) => items)];
  const bindings = [...new Map(all.map((binding) => [bindingId(binding), binding])).values()];

  /** @param {Place["kind"]} kind */
  const namesOf = (kind) => [
    ...(centre.kind === kind ? [centre.name] : []),
    ...bindings.filter((binding) => binding.destination_type === kind).map((binding) => binding.destination),
  ];
  /** @type {Queue[]} */
  const queues = await named(
    ["queues", vhost],
    [...namesOf("queue"), ...(route?.queues.slice(0, NEIGHBOURS_MAX) ?? [])],
  );
  /** @type {Exchange[]} */
  const exchanges = await named(
    ["exchanges", vhost],
    [
      ...namesOf("exchange"),
      ...bindings.map(({ source }) => source),
      ...queues.flatMap((queue) => queue.dead_letter_exchange ?? []),
      ...(route?.exchanges.slice(0, NEIGHBOURS_MAX).map(({ name }) => name) ?? []),
    ],
  );
  const alternates = exchanges.flatMap((exchange) => exchange.alternate_exchange ?? []);
  const missing = alternates.filter((name) => !exchanges.some((known) => known.name === name));
  /** @type {Exchange[]} */
  const fallbacks = await named(["exchanges", vhost], missing);
  const omitted = pages.reduce((sum, page) => sum + page.total_count - page.items.length, 0);
  return { exchanges: [...exchanges, ...fallbacks], queues, bindings, partial: { centre, omitted } };
}

/** @param {Binding} binding */
export const bindingId = (binding) =>
  JSON.stringify([binding.source, binding.destination_type, binding.destination, binding.properties_key]);
