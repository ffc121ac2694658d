// Getting messages from a queue. Unlike a peek that is a real delivery, which can take them out for good.

import { get, post } from "../common/api.js";
import { h } from "../common/dom.js";
import { choiceField, fieldRow, numberField } from "../common/fields.js";
import { openForm } from "../common/form.js";
import { plural, quoted } from "../common/format.js";
import { exchangeSegment } from "../common/links.js";
import { messageView } from "../common/message.js";
import { missingText } from "./fallback.js";

/** @import { Explanation, Message, Peek, Queue } from "../common/types.js" */

/** The most that one peek shows, and so the most whose way can be checked first. */
const REJECTS_MAX = 100;
const [PUT_BACK, REJECT] = ["put_back", "reject_requeue_false"];

/** @type {Record<string, { choice: string, done: string }>} */
const MODES = {
  [PUT_BACK]: { choice: "Put them back", done: "Put back" },
  ack_requeue_false: { choice: "Remove them for good", done: "Removed" },
  [REJECT]: { choice: "Reject them, as dead letters", done: "Rejected" },
};

/**
 * How many of the first messages there are to reject. It refuses if the dead letter of one would reach no queue.
 * @param {string} vhost @param {string} name @param {number} count
 */
async function countRejectable(vhost, name, count) {
  if (count > REJECTS_MAX) throw new Error(`Reject at most ${REJECTS_MAX} at a time, or use “Find and repair”.`);
  /** @param {string} reason */
  const refusal = (reason) =>
    new Error(`${reason} Rejecting would discard messages, so none was taken from ${quoted(name)}.`);
  /** @type {Queue} */
  const queue = await get(["queues", vhost, name]);
  const { dead_letter_exchange: exchange, dead_letter_routing_key: key } = queue;
  if (exchange === null) throw refusal("This queue has no dead-letter exchange.");
  if (queue.dead_letter_exchange_missing) throw refusal(missingText("dead-letter", exchange));
  /** @type {Peek} */
  const { items } = await get(["queues", vhost, name, "peek"], { count, truncate: 0 });
  /** @param {Message} message @returns {Promise<Explanation>} */
  const explain = ({ routing_key: ownKey, exchange: origin, properties }) => {
    /** @param {string} which */
    const death = (which) => ({
      [`x-${which}-death-reason`]: "rejected",
      [`x-${which}-death-queue`]: name,
      [`x-${which}-death-exchange`]: origin,
    });
    const headers = { ...death("first"), ...properties.headers, ...death("last"), ...(key !== null && { CC: [] }) };
    return post(["exchanges", vhost, exchangeSegment(exchange), "explain"], { routing_key: key ?? ownKey, headers });
  };
  const lost = (await Promise.all(items.map(explain))).find(({ routed }) => !routed);
  if (lost) throw refusal(`A dead letter would reach no queue. ${lost.reason}`);
  return items.length;
}

/** @param {string} vhost @param {string} queue */
export function getMessages(vhost, queue) {
  const number = numberField("How many", { value: 1, min: 1, required: true });
  const mode = choiceField(
    "Afterwards",
    Object.entries(MODES).map(([name, { choice }]) => [name, choice]),
  );
  const advice = h(
    "p",
    { class: "muted" },
    "Getting is a real delivery. What goes back is marked as redelivered, but is not delayed, and does not count against a delivery limit. To only look, peek.",
  );
  const results = h("div", { class: "card results" });
  /** Only these are replaced by the next. Of the others, this may be the last copy. @type {HTMLElement[]} */
  let putBack = [];
  openForm("Get messages", {
    fields: [{ node: advice }, fieldRow(number, mode), { node: results }],
    submit: "Get",
    repeats: true,
    async run() {
      const [wanted, ackmode] = [Number(number.read()), mode.read()];
      const count = ackmode === REJECT ? await countRejectable(vhost, queue, wanted) : wanted;
      /** @type {Message[]} */
      const messages = await post(["queues", vhost, queue, "get"], { count, ackmode, encoding: "auto" });
      const state = MODES[ackmode].done.toLowerCase();
      const views = messages.map((message, index) => messageView(vhost, { ...message, state }, index + 1, index === 0));
      for (const view of putBack) view.remove();
      putBack = ackmode === PUT_BACK ? views : [];
      for (const view of views.toReversed()) results.prepend(view);
      return messages.length > 0 ? `Got ${plural(messages.length, "message")}.` : "No message is ready.";
    },
  });
}
