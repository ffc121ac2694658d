import { get, within } from "../common/api.js";
import { vhostColumn } from "../common/columns.js";
import { h } from "../common/dom.js";
import { clock, exchangeName, micros } from "../common/format.js";
import { exchangeSegment, href, queueLink } from "../common/links.js";
import { shortList } from "../common/list.js";
import { badge, card, code, columns, empty, heading, muted, note, segments } from "../common/parts.js";
import { distributionChart, percentileColumns, percentileLines } from "../common/percentiles.js";
import { isOwn, may, session } from "../common/session.js";
import { table } from "../common/table.js";
import { BrokerHistory, TIMES } from "../common/timeline.js";
import { loadStallsCard } from "./stalls.js";
import { historyCards, loadSlowest, slowestCards, timeChoice } from "./waits.js";

/** @import { Page } from "../common/page.js" */
/** @import { Drop, Measure, Reactor } from "../common/types.js" */

const LONG_TURNS = 10;

/** @type {Record<Measure, string>} */
const MEASURES = { socket_to_socket: "Socket to socket", turn: "Turn", sync: "Disk sync" };
/** @type {Record<Measure, string>} */
const MEANINGS = {
  socket_to_socket: "From the arrival of input to having written what came of it.",
  turn: "One pass of a reactor's event loop. Whatever arrives meanwhile has to wait.",
  sync: "One write to disk. The confirm of a persistent message waits for it.",
};

/** @param {Page} page */
export function latency(page) {
  const history = new BrokerHistory(page);

  const load = async () => {
    /** @type {[Reactor[], Awaited<ReturnType<typeof loadSlowest>>, import("../common/dom.js").Child, unknown]} */
    const [reactors, slowest, drops] = await Promise.all([
      may("monitoring") ? get(["reactors"]) : [],
      loadSlowest(page),
      shortList(page, "drops", within("drops", page.vhost), (/** @type {Drop[]} */ rows) => dropTable(page, rows)),
      history.load(page.vhost),
    ]);
    return { reactors: reactors.filter(isOwn), drops, slowest };
  };

  const loadAll = () => Promise.all([load(), loadStallsCard(page)]);
  const content = page.live(loadAll, ([{ reactors, slowest, drops }, stalls]) => {
    const measure = /** @type {Measure} */ (
      Object.hasOwn(MEASURES, page.query.measure) ? page.query.measure : "socket_to_socket"
    );
    const hasReactors = reactors.length > 0;
    const choices = [
      history.spanChoice(),
      hasReactors && segments("Measure", MEASURES, measure, (chosen) => page.setQuery({ measure: chosen })),
    ];
    return [
      h("div", { class: "actions" }, choices),
      historyCards(history),
      slowestCards(page, slowest),
      hasReactors &&
        session.isCluster &&
        note(`The reactors are those of ${session.node}. The slowest is of any node.`),
      hasReactors && reactorCards(page, history, reactors, measure),
      stalls,
      card(
        "Recent drops",
        drops ||
          empty(
            "Nothing was dropped",
            "Messages that reach no queue, or die without a dead-letter exchange, are listed here.",
          ),
      ),
      hasReactors && card("Longest recent turns", longTurns(reactors)),
    ];
  });
  return [heading("Latency", { actions: timeChoice(page) }), content];
}

/** @param {Page} page @param {BrokerHistory} history @param {Reactor[]} reactors @param {Measure} measure */
function reactorCards(page, history, reactors, measure) {
  const chosen = reactors.find(({ reactor }) => String(reactor) === page.query.reactor);
  const options = { ...Object.fromEntries(reactors.map(({ reactor }) => [reactor, String(reactor)])), "": "Slowest" };
  const choice =
    reactors.length > 1 &&
    segments("Reactor", options, String(chosen?.reactor ?? ""), (reactor) => page.setQuery({ reactor }));
  const distributions = Object.fromEntries(
    (chosen ? [chosen] : reactors).map((row) => [`Reactor ${row.reactor}`, row[measure]]),
  );
  const summaries = table(
    [
      { title: "Reactor", cell: (row) => `Reactor ${row.reactor}` },
      ...percentileColumns((/** @type {Reactor} */ row) => row[measure]),
    ],
    reactors,
  );
  return [
    columns(
      card(
        "Percentiles over time",
        history.chart(MEASURES[measure], TIMES, percentileLines(measure, chosen?.reactor)),
        choice,
      ),
      card(
        "Distribution since the start",
        distributionChart(`${MEASURES[measure]} by percentile`, distributions, "Nothing measured yet"),
      ),
    ),
    card(MEASURES[measure], summaries, muted(MEANINGS[measure])),
  ];
}

/** @param {Drop} drop */
function placeOfDeath({ vhost, queue, exchange, routing_key: key }) {
  if (queue !== null) return queueLink(vhost, queue);
  return h("a", { href: href(["map"], { vhost, exchange: exchangeSegment(exchange), key }) }, "See why");
}

/** @param {Page} page @param {Drop[]} drops */
function dropTable(page, drops) {
  return table(
    [
      { title: "Time", minor: true, cell: (drop) => muted(clock(drop.timestamp)) },
      { title: "Reason", cell: (drop) => badge(drop.reason, "warn") },
      vhostColumn(page),
      { title: "Exchange", minor: true, cell: (drop) => exchangeName(drop.exchange) },
      { title: "Routing key", cell: (drop) => code(drop.routing_key) },
      { title: "Queue", cell: placeOfDeath },
      { title: "Sender", minor: true, cell: (drop) => muted(drop.sender) },
    ],
    drops,
  );
}

/** @param {Reactor[]} reactors */
function longTurns(reactors) {
  const turns = reactors.flatMap(({ reactor, long_turns: own }) => own.map((turn) => ({ reactor, turn })));
  if (turns.length === 0) return note("No turn of an event loop has run long.");
  return table(
    [
      { title: "Time", cell: ({ turn }) => muted(clock(turn.timestamp)) },
      { title: "Reactor", minor: true, cell: ({ reactor }) => reactor },
      {
        title: "Mostly spent",
        cell: ({ turn }) => (turn.cpu < turn.length / 2 ? "waiting for the CPU" : turn.activity),
      },
      { title: "Length", numeric: true, cell: ({ turn }) => micros(turn.length) },
      { title: "On the CPU", numeric: true, minor: true, cell: ({ turn }) => micros(turn.cpu) },
    ],
    turns.toSorted((a, b) => b.turn.length - a.turn.length).slice(0, LONG_TURNS),
  );
}
