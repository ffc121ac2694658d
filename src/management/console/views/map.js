import { bind, bindingTable } from "../actions/bindings.js";
import { declareExchange, declareQueue } from "../actions/declare.js";
import { graphOf } from "../map/graph.js";
import { legend, picture, reveal, revealChosen } from "../map/picture.js";
import { Probe, verdict } from "../map/probe.js";
import { REACH_MAX, loadTopology } from "../map/topology.js";
import { exists, suggestions } from "../common/api.js";
import { h } from "../common/dom.js";
import { choiceField, fieldRow, nameField } from "../common/fields.js";
import { openForm } from "../common/form.js";
import { count, exchangeName, quoted } from "../common/format.js";
import { exchangeSegment, go } from "../common/links.js";
import { button, card, empty, heading, note } from "../common/parts.js";
import { homeVhost } from "../common/session.js";

/** @import { Topology } from "../map/topology.js" */
/** @import { Place } from "../common/types.js" */
/** @import { Page } from "../common/page.js" */

/** @param {string} [id] A box's. @returns {Place | undefined} */
function placeOf(id = "") {
  const [kind] = id.split(":");
  return kind === "exchange" || kind === "queue" ? { kind, name: id.slice(kind.length + 1) } : undefined;
}

/** @param {Page} page */
export function routingMap(page) {
  const vhost = homeVhost(page);
  if (!vhost) return [heading("Routing map"), empty("No virtual host", "Ask an administrator for permissions in one.")];
  const probe = new Probe(page, vhost);

  /** @param {string} id */
  const select = (id) => {
    const place = placeOf(id);
    if (place?.kind === "exchange") probe.offer(place.name);
    return page.setQuery({ selected: id, reach: null });
  };

  /** A box that is chosen by its name may be anywhere. */
  let isSought = Boolean(page.query.selected);
  /** @param {string} id */
  const seek = (id) => {
    isSought = true;
    return select(id);
  };
  const reach = () => Math.min(Math.max(Math.floor(Number(page.query.reach)) || 1, 1), REACH_MAX);
  const showMore = () =>
    reach() < REACH_MAX && button("Show more", () => page.setQuery({ reach: reach() * 4 }), "small");

  const load = async () => {
    const trace = await probe.trace();
    const start = trace.route && placeOf(`exchange:${trace.route.exchanges[0]?.name ?? ""}`);
    return { trace, topology: await loadTopology(vhost, placeOf(page.query.selected) ?? start, trace.route, reach()) };
  };

  let revealed = "";
  const content = page.live(load, ({ trace, topology }) => {
    const centre = topology.partial?.centre;
    const selected = centre ? `${centre.kind}:${centre.name}` : page.query.selected;
    const graph = graphOf(topology, trace.route, selected);
    const place = graph.boxes.some(({ id }) => id === selected) ? placeOf(selected) : undefined;
    const lit = JSON.stringify([centre, graph.boxes.filter((box) => box.lit).map(({ id }) => id)]);
    if (isSought) requestAnimationFrame(() => revealChosen(content));
    else if (lit !== revealed) requestAnimationFrame(() => reveal(content));
    isSought = false;
    revealed = lit;
    const drawing = graph.boxes.length > 0 || centre ? picture(graph, selected, select) : lesson();
    return [
      h(
        "section",
        { class: "card" },
        h("header", {}, verdict(vhost, trace), legend()),
        extent(topology, showMore()),
        drawing,
      ),
      place && selection(vhost, place, topology, probe),
    ];
  });

  const actions = [
    button("Find", () => find(vhost, seek)),
    button("Add exchange", () => declareExchange(vhost, (name) => seek(`exchange:${name}`))),
    button("Add queue", () => declareQueue(vhost, (name) => seek(`queue:${name}`))),
    button("Add binding", () => bind(vhost, ends(placeOf(page.query.selected), page.query.exchange))),
  ];
  return [heading("Routing map", { above: `Virtual host ${quoted(vhost)}`, actions }), probe.node, content];
}

/** The ends to offer for a new binding. @param {Place | undefined} place @param {string} [traced] An exchange. */
function ends(place, traced) {
  if (place?.kind === "exchange") return { source: place.name };
  return { source: traced === "amq.default" ? undefined : traced, destination: place?.name };
}

const lesson = () =>
  empty(
    "Nothing is routed here yet",
    "Publishers send to an exchange, and bindings lead from there to queues. Add one of each, then type a routing key.",
  );

/** @param {Topology} topology @param {HTMLElement | false} showMore */
function extent({ partial }, showMore) {
  if (!partial) return false;
  const { centre, omitted } = partial;
  const rest = omitted > 0 ? `, without ${count(omitted)} of its neighbours` : "";
  return note(
    `This virtual host is large, so the map shows what lies around ${exchangeName(centre.name)}${rest}. Choose a box to move there, or use Find. `,
    omitted > 0 && showMore,
  );
}

/** @param {string} vhost @param {Place} place @param {Topology} topology @param {Probe} probe */
function selection(vhost, { kind, name }, topology, probe) {
  const isExchange = kind === "exchange";
  const bindings = topology.bindings.filter(
    (binding) =>
      (isExchange && binding.source === name) || (binding.destination_type === kind && binding.destination === name),
  );
  const content =
    bindings.length > 0 ? bindingTable(bindings, ["source", "destination"]) : note("It has no bindings yet.");
  return card(`Bindings of ${exchangeName(name)}`, content, [
    isExchange && button("Trace from here", () => probe.startAt(name), "small"),
    button(`Open ${kind}`, () => go([`${kind}s`, vhost, exchangeSegment(name)]), "small"),
  ]);
}

/** @param {string} vhost @param {(id: string) => unknown} select */
function find(vhost, select) {
  const kind = choiceField("Kind", ["queue", "exchange"]);
  const name = nameField("Name", (typed) => suggestions([`${kind.read()}s`, vhost], typed), {
    required: true,
    autofocus: true,
  });
  openForm("Find on the map", {
    fields: [fieldRow(kind, name)],
    submit: "Show",
    async run() {
      if (!(await exists([`${kind.read()}s`, vhost], name.read())))
        throw new Error(`There is no ${kind.read()} of that name.`);
      await select(`${kind.read()}:${name.read()}`);
    },
  });
}
