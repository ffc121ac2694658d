// Purging and deleting queues and exchanges. Each dialog counts what would be lost, for as long as it is open.

import { firstPage, get, remove } from "../common/api.js";
import { confirm, recounted } from "../common/form.js";
import { count, plural, quoted } from "../common/format.js";
import { go } from "../common/links.js";

/** @import { Exchange, Peek, Queue } from "../common/types.js" */

/** @param {(string | false | undefined)[]} parts */
const sentences = (...parts) => parts.filter(Boolean).join(" ");

/** A queue whose node is down has no figures. @param {Queue | undefined} queue @returns {queue is Queue} */
const isCounted = (queue) => queue?.messages !== undefined;

/** @param {Queue | undefined} queue */
function purgeText(queue) {
  if (!isCounted(queue)) return "All its ready messages are thrown away, and all that wait for a retry.";
  const { messages_ready: ready, messages_delayed: delayed, messages_unacknowledged: unacked } = queue;
  return sentences(
    `This throws away ${plural(ready + delayed, "message")}: ${count(ready)} ready, and ${count(delayed)} delayed for a retry.`,
    queue.settings?.["dead-letter-strategy"] === "at-least-once" && "Dead letters that no queue has taken yet go too.",
    unacked > 0 && `Consumers keep the ${count(unacked)} that they hold.`,
  );
}

/** @param {string} vhost @param {string} name @param {Queue} [known] */
export function purge(vhost, name, known) {
  const path = ["queues", vhost, name];
  confirm(
    "Purge",
    "queue",
    name,
    recounted(() => get(path), purgeText, known),
    async () => {
      await remove([...path, "contents"]);
      return `Purged ${quoted(name)}`;
    },
  );
}

/** @param {Queue | undefined} queue */
const queueText = (queue) =>
  sentences(
    "Its messages and bindings go with it, and its consumers are cancelled.",
    isCounted(queue) &&
      `It has ${plural(queue.consumers, "consumer")} and ${plural(queue.messages, "message")}: ${count(queue.messages_ready)} ready, ${count(queue.messages_unacknowledged)} unacked and ${count(queue.messages_delayed)} delayed.`,
  );

/** @param {string} vhost @param {string} name @param {Queue} [known] */
export function deleteQueue(vhost, name, known) {
  const path = ["queues", vhost, name];
  confirm(
    "Delete",
    "queue",
    name,
    recounted(() => get(path), queueText, known),
    async () => {
      await remove(path);
      go(["queues"], { vhost });
      return `Deleted ${quoted(name)}`;
    },
  );
}

/** @param {string[]} path An exchange's. */
async function countDependents(path) {
  /** @type {Exchange} */
  const { type } = await get(path);
  const { total_count: feeders } = await firstPage([...path, "feeders"], 1);
  if (type !== "x-delayed-message") return { feeders };
  // Deleting needs no permission to read, and peeking does.
  const peek = await get([...path, "peek"], { count: 0 }).catch(() => undefined);
  return { feeders, delayed: /** @type {Partial<Peek>} */ (peek ?? {}) };
}

/** @param {{ feeders: number, delayed?: Partial<Peek> }} [dependents] */
const exchangeText = ({ feeders, delayed } = { feeders: 0 }) =>
  sentences(
    "Its bindings go with it, and publishing to it becomes an error.",
    delayed &&
      `It throws away ${delayed.total === undefined ? "the messages" : plural(delayed.total, "message")} waiting in it.`,
    feeders > 0 &&
      `It is the dead-letter or alternate exchange of ${plural(feeders, "object")}, whose messages will go nowhere.`,
  );

/** @param {string} vhost @param {string} name */
export function deleteExchange(vhost, name) {
  const path = ["exchanges", vhost, name];
  confirm(
    "Delete",
    "exchange",
    name,
    recounted(() => countDependents(path), exchangeText),
    async () => {
      await remove(path);
      go(["exchanges"], { vhost });
      return `Deleted ${quoted(name)}`;
    },
  );
}
