import { declareQueue } from "../actions/declare.js";
import { within } from "../common/api.js";
import { countColumn, features, nodeColumn, rateColumn, timeColumn, vhostColumn } from "../common/columns.js";
import { micros } from "../common/format.js";
import { queueLink } from "../common/links.js";
import { pagedList } from "../common/list.js";
import { button, empty, heading } from "../common/parts.js";
import { homeVhost } from "../common/session.js";

/** @import { Page } from "../common/page.js" */
/** @import { Queue } from "../common/types.js" */

/** @param {Page} page */
export function queueList(page) {
  return [
    heading("Queues", { actions: button("Add queue", () => declareQueue(homeVhost(page)), "primary") }),
    pagedList(page, {
      noun: "queues",
      path: within("queues", page.vhost),
      key: (/** @type {Queue} */ queue) => [queue.vhost, queue.name],
      columns: [
        { title: "Name", sort: "name", cell: (queue) => queueLink(queue.vhost, queue.name) },
        vhostColumn(page),
        nodeColumn(),
        { title: "Type", sort: "type", minor: true, cell: (queue) => queue.type },
        { title: "Features", minor: true, cell: features },
        countColumn("Consumers", "consumers", true),
        countColumn("Ready", "messages_ready"),
        countColumn("Unacked", "messages_unacknowledged"),
        countColumn("Delayed", "messages_delayed"),
        rateColumn("In", "publish"),
        rateColumn("Out", "deliver_get"),
        timeColumn("Behind", "behind"),
        {
          title: "Wait p99",
          sort: "latency.wait.p99",
          numeric: true,
          minor: true,
          cell: (queue) => micros(queue.latency?.wait?.p99),
        },
      ],
      whenEmpty: () =>
        empty("No queues", "A queue holds messages until a consumer takes them. Add one, or let a client declare it."),
    }),
  ];
}
