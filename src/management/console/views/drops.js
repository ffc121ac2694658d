// The messages that went nowhere, in groups with the same reason, exchange, key and queue.

import { vhostColumn } from "../common/columns.js";
import { h } from "../common/dom.js";
import { clock, count, exchangeName } from "../common/format.js";
import { exchangeSegment, href, queueLink } from "../common/links.js";
import { badge, code, muted } from "../common/parts.js";
import { table } from "../common/table.js";

/** @import { Page } from "../common/page.js" */
/** @import { Drop } from "../common/types.js" */

/** @param {Drop} drop */
function placeOfDeath({ vhost, queue, exchange, routing_key: key, headers }) {
  if (queue !== null) return queueLink(vhost, queue);
  const query = { vhost, exchange: exchangeSegment(exchange), key };
  if (headers === null) return h("a", { href: href(["map"], query) }, "See why, without its headers");
  const encoded = Object.keys(headers).length > 0 && JSON.stringify(headers);
  return h("a", { href: href(["map"], { ...query, headers: encoded }) }, "See why");
}

/** @param {Page} page @param {Drop[]} drops */
export function dropTable(page, drops) {
  return table(
    [
      { title: "Latest", cell: (drop) => muted(clock(drop.timestamp)) },
      { title: "Reason", cell: (drop) => [badge(drop.reason, "warn"), drop.returned && [" ", badge("returned")]] },
      { title: "Count", numeric: true, cell: (drop) => count(drop.count) },
      vhostColumn(page),
      { title: "Exchange", cell: (drop) => exchangeName(drop.exchange) },
      { title: "Routing key", cell: (drop) => code(drop.routing_key) },
      { title: "Queue", cell: placeOfDeath },
      { title: "Message id", cell: (drop) => drop.message_id !== null && code(drop.message_id) },
      { title: "Sender", cell: (drop) => muted(drop.sender) },
    ],
    drops,
    { stacked: true },
  );
}
