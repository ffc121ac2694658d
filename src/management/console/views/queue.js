import { bind, bindingTable } from "../actions/bindings.js";
import { fallbackLink, missingText } from "../actions/fallback.js";
import { getMessages } from "../actions/get.js";
import { publish } from "../actions/publish.js";
import { repair } from "../actions/repair.js";
import { deleteQueue, purge } from "../actions/destroy.js";
import { features } from "../common/columns.js";
import { h } from "../common/dom.js";
import { bytes, count, micros } from "../common/format.js";
import { go, policyLink } from "../common/links.js";
import { shortList } from "../common/list.js";
import {
  button,
  card,
  caution,
  columns,
  crumbs,
  entries,
  facts,
  heading,
  note,
  state,
  stats,
} from "../common/parts.js";
import { peekCard } from "../common/peek.js";
import { distributionChart } from "../common/percentiles.js";
import { session } from "../common/session.js";
import { COUNTS, RATES, TIMES, Watch } from "../common/timeline.js";
import { rateOf } from "../common/types.js";
import { consumerTable } from "./consumers.js";
import { membersCard } from "./queue-members.js";
import { offsetsCard, streamPeekCard, streamStats } from "./stream.js";

/** @import { Page } from "../common/page.js" */
/** @import { Binding, Queue } from "../common/types.js" */

/** @param {Page} page @param {string} vhost @param {string} name */
export function queuePage(page, vhost, name) {
  const path = ["queues", vhost, name];
  /** @type {Watch<Queue>} */
  const watch = new Watch(page);
  const messages = peekCard(page, vhost, path, { ready: "Ready", unacked: "Unacked", delayed: "Delayed" });
  const streamMessages = streamPeekCard(vhost, path);
  /** @type {Queue | undefined} */
  let known;
  const find = button("Find", () => repair(vhost, name, true));
  find.hidden = true;
  // A stream allows none of these.
  const takers = [
    button("Find and repair", () => repair(vhost, name, false)),
    button("Get", () => getMessages(vhost, name)),
    button("Purge", () => purge(vhost, name, known), "danger"),
  ];
  const deleter = button("Delete", () => deleteQueue(vhost, name, known), "danger");

  const load = async () => {
    const queue = await watch.load(path);
    known = queue;
    const { messages_ready: ready, messages_unacknowledged: unacked, messages_delayed: delayed } = queue;
    messages.follow({ ready, unacked, delayed }, queue.consumers > 0);
    const isStream = queue.type === "stream";
    for (const taker of takers) taker.hidden = isStream;
    find.hidden = !isStream;
    const bindings = await shortList(page, "bindings", [...path, "bindings"], (/** @type {Binding[]} */ rows) =>
      bindingTable(rows, ["source"]),
    );
    // A stream that has no leader has no figures either.
    const offsets = queue.next_offset !== undefined && (await offsetsCard(page, path));
    return { queue, isStream, bindings, offsets };
  };

  const content = page.live(load, ({ queue, isStream, bindings, offsets }) => [
    warning(queue),
    queue.dead_letter_exchange_missing && caution(missingText("dead-letter", queue.dead_letter_exchange ?? "")),
    isStream ? streamStats(queue) : queueStats(queue),
    columns(...charts(watch)),
    membersCard(queue),
    offsets,
    isStream ? streamMessages : messages.node,
    !isStream && columns(...waiting(queue, watch)),
    columns(
      card("Settings", settings(queue)),
      card(
        "Bindings",
        bindings,
        button("Add binding", () => bind(vhost, { destination: name }), "small"),
      ),
    ),
    card(
      "Consumers",
      consumerTable(queue.consumer_details, "queue") || note("None. Messages wait here until a client consumes them."),
    ),
  ]);
  return [
    heading(name, { above: crumbs("Queues", vhost), actions: actions(vhost, name, [find, ...takers, deleter]) }),
    content,
  ];
}

/** @param {Queue} queue */
const queueStats = (queue) =>
  stats([
    ["Ready", count(queue.messages_ready)],
    ["Unacked", count(queue.messages_unacknowledged)],
    ["Delayed", count(queue.messages_delayed)],
    ["Consumers", count(queue.consumers)],
    ["Wait p99", micros(queue.latency?.wait?.p99)],
    ["Behind", micros(queue.latency?.behind)],
  ]);

/** @param {Queue} queue */
function warning(queue) {
  if (queue.state !== "down" && queue.state !== "minority") return false;
  const text = queue.replication
    ? "It has no leader. The queue cannot be used until a majority of its members is online."
    : `Its node, ${queue.node}, does not answer. The queue cannot be used until it does.`;
  return h("p", { class: "callout" }, text);
}

/** @param {string} vhost @param {string} name @param {HTMLElement[]} others */
function actions(vhost, name, others) {
  return [
    button("Show on map", () => go(["map"], { vhost, selected: `queue:${name}` })),
    others,
    button("Publish", () => publish(vhost, "", { key: name }), "primary"),
  ];
}

/** @param {Watch<Queue>} watch */
function charts(watch) {
  const rates = watch.chart("Message rates", RATES, {
    In: (queue) => rateOf(queue, "publish"),
    Delivered: (queue) => rateOf(queue, "deliver_get"),
    Acked: (queue) => rateOf(queue, "ack"),
    Redelivered: (queue) => rateOf(queue, "redeliver"),
    Died: (queue) => rateOf(queue, "dead_letter") + rateOf(queue, "discard"),
  });
  const depth = watch.chart("Queued messages", COUNTS, {
    Ready: (queue) => queue.messages_ready,
    Unacked: (queue) => queue.messages_unacknowledged,
    Delayed: (queue) => queue.messages_delayed,
  });
  return [card("Message rates", rates), card("Queued messages", depth, watch.spanChoice())];
}

/** @param {Queue} queue @param {Watch<Queue>} watch */
function waiting({ latency }, watch) {
  const overTime = watch.chart("Waiting time", TIMES, {
    p50: (queue) => queue.latency?.wait?.p50,
    p99: (queue) => queue.latency?.wait?.p99,
    "Oldest ready": (queue) => queue.latency?.oldest_age,
    "Oldest unacked": (queue) => queue.latency?.oldest_unacked_age,
  });
  const covered = latency && note(`Percentiles cover the last ${Math.round(latency.window / 1e6)} s.`);
  const times = { "Until delivered": latency?.wait, "Then until acked": latency?.ack };
  return [
    card("How long messages wait", [overTime, covered]),
    card("Distribution", distributionChart("Waiting time by percentile", times, "Nothing was delivered lately")),
  ];
}

/** @param {Queue} queue @returns {[string, string][]} */
function deduplication({ settings: inForce, message_stats: counts, deduplication_ids: ids }) {
  if (!inForce?.["deduplication-window"]) return [];
  return [
    ["Duplicates dropped", count(counts?.deduplicate)],
    ["Message ids kept", count(ids)],
    ["Ids without room", count(counts?.deduplication_overflow)],
  ];
}

/** @param {Queue} queue */
function settings(queue) {
  const { vhost, policy, operator_policy: operatorPolicy, dead_letter_exchange: deadLetters } = queue;
  return facts([
    ["State", state(queue.state)],
    ["Type", queue.type],
    ["Features", features(queue)],
    ["Arguments", entries(queue.arguments)],
    ["Policy", policy ? policyLink(vhost, policy) : null],
    ["Operator policy", operatorPolicy ? policyLink(vhost, operatorPolicy) : false],
    ["In force", entries(queue.settings)],
    [
      "Dead letters go to",
      typeof deadLetters === "string" && fallbackLink(vhost, deadLetters, queue.dead_letter_exchange_missing),
    ],
    ...deduplication(queue),
    ["Size of bodies", bytes(queue.message_bytes)],
    ["Memory", bytes(queue.memory)],
    ["Node", session.isCluster && queue.node],
    ["Reactor", queue.reactor],
  ]);
}
