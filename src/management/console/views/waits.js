// How long messages wait, and in which queues and with which consumers: now, and at an earlier time.

import { firstPage, within } from "../common/api.js";
import { countColumn, timeColumn, vhostColumn } from "../common/columns.js";
import { h } from "../common/dom.js";
import { micros, moment } from "../common/format.js";
import { queueLink } from "../common/links.js";
import { button, card, columns, empty, muted, note } from "../common/parts.js";
import { table } from "../common/table.js";
import { TIMES } from "../common/timeline.js";
import { slowConsumerTable } from "./consumers.js";

/** @import { Page } from "../common/page.js" */
/** @import { BrokerHistory } from "../common/timeline.js" */
/** @import { Consumer, Paged, Queue, Sample } from "../common/types.js" */

const SHOWN = 10;

/** Chooses the time that the charts are around. It belongs outside any live region. @param {Page} page */
export function timeChoice(page) {
  const input = h("input", { type: "datetime-local", value: page.query.at, onchange: () => choose(input.value) });
  /** @param {string} at */
  const choose = (at) => page.setQuery({ at });
  const showNow = () => choose((input.value = ""));
  return h("div", { class: "actions" }, h("label", {}, "Around ", input), button("Now", showNow, "small"));
}

/** @param {Page} page */
export async function loadSlowest(page) {
  /** @param {string} kind @param {string} sort */
  const worst = (kind, sort) => firstPage(within(kind, page.vhost), SHOWN, { sort, sort_reverse: true });
  /** @type {Paged<Queue>[]} */
  const queuePages = await Promise.all([worst("queues", "latency.behind"), worst("queues", "latency.wait.p99")]);
  /** @type {Paged<Consumer>} */
  const consumers = await worst("consumers", "latency.oldest_unacked_age");
  // Those that are behind now come first, and then those whose messages waited longest lately.
  const behind = queuePages[0].items.filter((queue) => queue.latency?.behind);
  /** @param {Queue} queue */
  const isListed = (queue) => behind.some(({ vhost, name }) => vhost === queue.vhost && name === queue.name);
  const others = queuePages[1].items.filter((queue) => queue.latency?.wait && !isListed(queue));
  return {
    queues: [...behind, ...others].slice(0, SHOWN),
    consumers: consumers.items.filter((consumer) => consumer.messages_unacknowledged > 0),
  };
}

/** @param {Page} page @param {Awaited<ReturnType<typeof loadSlowest>>} slowest */
export function slowestCards(page, { queues, consumers }) {
  const whenEmpty = empty(
    "No queue is behind",
    "The queues whose messages have waited longest for a consumer or for an ack come first here.",
  );
  return [
    card(
      "Slowest queues",
      queues.length > 0 ? queueTable(page, queues) : whenEmpty,
      muted("As they are now. Percentiles cover the last 15 to 30 s."),
    ),
    consumers.length > 0 && card("Slowest consumers", slowConsumerTable(consumers)),
  ];
}

/** @param {Page} page @param {Queue[]} queues */
function queueTable(page, queues) {
  return table(
    [
      { title: "Queue", cell: (queue) => queueLink(queue.vhost, queue.name) },
      vhostColumn(page),
      timeColumn("Behind", "behind", false),
      timeColumn("Oldest ready", "oldest_age"),
      timeColumn("Oldest unacked", "oldest_unacked_age"),
      countColumn("Consumers", "consumers"),
      { title: "Wait p50", numeric: true, minor: true, cell: (queue) => micros(queue.latency?.wait?.p50) },
      { title: "Wait p99", numeric: true, cell: (queue) => micros(queue.latency?.wait?.p99) },
      { title: "Ack p99", numeric: true, minor: true, cell: (queue) => micros(queue.latency?.ack?.p99) },
    ],
    queues,
    { key: (queue) => [queue.vhost, queue.name] },
  );
}

/** Each queue that was the worst at some time, with its worst moment. @param {Sample[]} samples */
function worstMoments(samples) {
  const moments = samples.flatMap(({ timestamp, worst_queue: queue }) => (queue ? [{ timestamp, ...queue }] : []));
  const rising = moments.toSorted((a, b) => a.behind - b.behind);
  const ofEach = new Map(rising.map((worst) => [JSON.stringify([worst.vhost, worst.name]), worst]));
  if (ofEach.size === 0) return note("No queue was behind in this time.");
  return table(
    [
      { title: "Queue", cell: ({ vhost, name }) => (vhost === null ? name : queueLink(vhost, name)) },
      { title: "Behind by up to", numeric: true, cell: ({ behind }) => micros(behind) },
      { title: "At", cell: ({ timestamp }) => muted(moment(timestamp)) },
    ],
    [...ofEach.values()].toSorted((a, b) => b.behind - a.behind).slice(0, SHOWN),
  );
}

/** @param {BrokerHistory} history */
export function historyCards(history) {
  const times = history.chart("Times of messages", TIMES, {
    "Wait p99": (sample) => sample.wait?.p99,
    "Ack p99": (sample) => sample.ack?.p99,
    "Confirm p99": (sample) => sample.confirm?.p99,
    Behind: (sample) => sample.worst_queue?.behind,
  });
  return [
    columns(card("Times of messages", times), card("Furthest behind", worstMoments(history.shown))),
    columns(card("Message rates", history.ratesChart()), card("Queued messages", history.depthChart())),
  ];
}
