// The card that lists the times at which clients had to wait for the broker.

import { micros, moment } from "../common/format.js";
import { queueLink } from "../common/links.js";
import { shortList } from "../common/list.js";
import { badge, badges, card, empty, muted, segments } from "../common/parts.js";
import { may, session } from "../common/session.js";
import { table } from "../common/table.js";

/** @import { Page } from "../common/page.js" */

/**
 * @typedef {object} Stall
 * @property {number} timestamp
 * @property {number} length
 * @property {boolean} ongoing
 * @property {string} cause
 * @property {string} detail
 * @property {number | null} reactor
 * @property {string} vhost
 * @property {string | null} queue
 * @property {string} [node]
 */

/** Nothing, for a user who may not see them. @param {Page} page */
export async function loadStallsCard(page) {
  if (!may("monitoring")) return false;
  const order = page.query.stalls_order === "longest" ? "longest" : "latest";
  const query = order === "longest" ? { sort: "length", sort_reverse: true } : {};
  const list = await shortList(page, "stalls", ["stalls"], stallTable, query);
  const choice = segments("Order of stalls", { latest: "Latest", longest: "Longest" }, order, (chosen) =>
    page.setQuery({ stalls_order: chosen, stalls: null }),
  );
  return card(
    "Recent stalls",
    list || empty("No stalls", "Pauses, slow disks and followers, elections and alarms are listed here for a day."),
    list && choice,
  );
}

/** @param {Stall[]} stalls */
function stallTable(stalls) {
  return table(
    [
      { title: "Began", cell: (stall) => muted(moment(stall.timestamp)) },
      session.isCluster && { title: "Node", cell: (stall) => stall.node },
      { title: "Length", numeric: true, cell: (stall) => micros(stall.length) },
      {
        title: "Cause",
        cell: (stall) => badges(badge(stall.cause.replace("_", " "), "warn"), stall.ongoing && badge("ongoing", "bad")),
      },
      { title: "Detail", cell: (stall) => stall.detail },
      { title: "Where", minor: true, cell: place },
    ],
    stalls,
  );
}

/** @param {Stall} stall */
function place({ vhost, queue, reactor }) {
  if (queue !== null) return queueLink(vhost, queue);
  return reactor !== null && `Reactor ${reactor}`;
}
