import { within } from "../common/api.js";
import { countColumn, rateColumn, timeColumn } from "../common/columns.js";
import { count, visible } from "../common/format.js";
import { channelLink, queueLink } from "../common/links.js";
import { pagedList } from "../common/list.js";
import { badge, badges, code, empty, entries, heading, muted, note } from "../common/parts.js";
import { spansVhosts } from "../common/session.js";
import { table } from "../common/table.js";

/** @import { Page } from "../common/page.js" */
/** @import { Column } from "../common/table.js" */
/** @import { Consumer } from "../common/types.js" */

const SHOWN_WITH_OWNER = 25;

/** @type {Record<"queue" | "tag" | "channel" | "mode" | "prefetch" | "unacked" | "rate" | "ack" | "oldest", Column<Consumer>>} */
const COLUMNS = {
  queue: { title: "Queue", sort: "queue.name", cell: ({ queue }) => queueLink(queue.vhost, queue.name) },
  tag: { title: "Tag", sort: "consumer_tag", minor: true, cell: (consumer) => code(consumer.consumer_tag) },
  channel: {
    title: "Channel",
    sort: "channel_details.name",
    cell: ({ channel_details: it }) => channelLink(it.name, `${it.peer_host}:${it.peer_port} (${it.number})`),
  },
  mode: {
    title: "Mode",
    minor: true,
    cell: (consumer) =>
      badges(
        badge(consumer.ack_required ? "acks" : "no acks"),
        consumer.exclusive && badge("exclusive"),
        !consumer.active && badge("standing by", "warn"),
        entries(consumer.arguments),
      ),
  },
  prefetch: countColumn("Prefetch", "prefetch_count", true),
  unacked: countColumn("Unacked", "messages_unacknowledged", true),
  rate: rateColumn("Rate", "deliver_get"),
  ack: timeColumn("Ack time", "ack_time"),
  oldest: timeColumn("Oldest unacked", "oldest_unacked_age", false),
};

/** @param {Consumer} consumer */
const key = (consumer) => [consumer.channel_details.name, consumer.consumer_tag];

/** @param {Page} page */
export function consumerList(page) {
  const { queue, ...others } = COLUMNS;
  return [
    heading("Consumers"),
    pagedList(page, {
      noun: "consumers",
      path: within("consumers", page.vhost),
      key,
      columns: [
        queue,
        spansVhosts(page) && {
          title: "Vhost",
          sort: "queue.vhost",
          minor: true,
          cell: (row) => muted(visible(row.queue.vhost)),
        },
        ...Object.values(others),
      ],
      whenEmpty: () => empty("No consumers", "Have a client consume from a queue, and it shows up here."),
    }),
  ];
}

/** @param {Consumer[]} consumers */
export function slowConsumerTable(consumers) {
  const { queue, tag, channel, unacked, rate, ack, oldest } = COLUMNS;
  return table([queue, tag, channel, unacked, rate, ack, oldest], consumers, { key });
}

/** The consumers of one queue or channel, if it has any. @param {Consumer[] | undefined} consumers @param {"queue" | "channel"} owner */
export function consumerTable(consumers, owner) {
  if (!consumers?.length) return false;
  const others = Object.values(COLUMNS).filter((column) => column !== COLUMNS[owner]);
  const hidden = consumers.length - SHOWN_WITH_OWNER;
  return [
    table(others, consumers.slice(0, SHOWN_WITH_OWNER), { key }),
    hidden > 0 && note(`The list of consumers has the other ${count(hidden)}.`),
  ];
}
