// Finding, moving, discarding and redriving a queue's messages. The broker does a stretch for each request.

import { post, reasonOf, suggestions } from "../common/api.js";
import { h, replace } from "../common/dom.js";
import { areaField, choiceField, nameField } from "../common/fields.js";
import { openForm } from "../common/form.js";
import { count, plural } from "../common/format.js";
import { messageView } from "../common/message.js";
import { button } from "../common/parts.js";

/** @import { Stretch } from "../common/types.js" */

const SHOWN_MAX = 50;
/** @type {Record<string, { choice: string, done: string }>} */
const ACTIONS = {
  find: { choice: "Find messages", done: "Found" },
  move: { choice: "Move messages to another queue", done: "Moved" },
  redrive: { choice: "Send dead letters back to where they died", done: "Sent back" },
  discard: { choice: "Discard messages for good", done: "Discarded" },
};

/** @param {string} vhost @param {string} queue @param {boolean} isStream Nothing can be taken out of one. */
export function repair(vhost, queue, isStream) {
  const action = choiceField(
    "What to do",
    Object.entries(ACTIONS)
      .filter(([name]) => name === "find" || !isStream)
      .map(([name, { choice }]) => [name, choice]),
  );
  const matches = areaField("Only those that match", {
    rows: 2,
    hint: "One on each line, and all must hold: message_id=42, routing_key=eu.order, header.tenant=acme or body=text.",
  });
  const destination = nameField("To queue", (typed) => suggestions(["queues", vhost], typed));
  const progress = h("div", { class: "progress" });
  const results = h("div", { class: "card results" });
  const place = h("div");
  action.input.addEventListener("change", () => replace(place, action.read() === "move" && destination.node));

  async function run() {
    const name = action.read();
    const match = matches.read().split("\n").filter(Boolean);
    const sums = { examined: 0, count: 0, not_dead: 0, queue_gone: 0, unacked: 0 };
    const summary = () =>
      [
        `${ACTIONS[name].done} ${plural(sums.count, "message")}.`,
        sums.not_dead > 0 && `Left ${count(sums.not_dead)} that died in no queue.`,
        sums.queue_gone > 0 && `Left ${count(sums.queue_gone)} whose queue no longer exists.`,
        sums.unacked > 0 && `Left ${count(sums.unacked)} that consumers hold.`,
      ]
        .filter(Boolean)
        .join(" ");
    let isStopped = false;
    const [bar, text] = [h("progress", { "aria-label": "Progress" }), h("span", { class: "muted" })];
    replace(results);
    replace(
      progress,
      bar,
      text,
      button("Stop", () => (isStopped = true), "small"),
    );

    /** @param {string | null} cursor @param {number} [total] @returns {Promise<string>} */
    const goOn = async (cursor, total) => {
      /** @type {Stretch} */
      const stretch = await post(["queues", vhost, queue, name], {
        match,
        cursor,
        ...(name === "move" && { destination: destination.read() }),
        ...(name === "find" && { count: SHOWN_MAX - sums.count }),
      });
      for (const message of stretch.messages ?? []) {
        const position = results.childElementCount + 1;
        results.append(messageView(vhost, message, position, position === 1));
      }
      sums.examined += stretch.examined;
      sums.count += stretch.count;
      sums.not_dead += stretch.not_dead ?? 0;
      sums.queue_gone += stretch.queue_gone ?? 0;
      sums.unacked = stretch.unacked ?? 0;
      if (stretch.stopped) throw new Error(stretch.stopped);
      if (!stretch.next) return summary();
      if (name === "find" && sums.count >= SHOWN_MAX) return `These are the first ${SHOWN_MAX}. There may be more.`;
      // Closing the dialog stops it too.
      if (isStopped || !progress.isConnected) return `Stopped. ${summary()}`;
      const all = total ?? stretch.total;
      Object.assign(bar, { max: Math.max(all, 1), value: sums.examined });
      text.textContent = `Looked at ${count(sums.examined)} of ${count(all)}`;
      return goOn(stretch.next, all);
    };
    try {
      return await goOn(null);
    } catch (error) {
      throw sums.count > 0 ? new Error(`${summary()} Then it stopped: ${reasonOf(error)}`) : error;
    } finally {
      replace(progress);
    }
  }

  openForm(isStream ? "Find" : "Find and repair", {
    fields: [action, matches, { node: place }, { node: progress }, { node: results }],
    submit: "Start",
    repeats: true,
    stoppable: true,
    run,
  });
}
