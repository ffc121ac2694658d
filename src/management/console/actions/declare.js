// Declaring queues and exchanges.

import { put, suggestions } from "../common/api.js";
import {
  checkField,
  choiceField,
  combined,
  fieldRow,
  filledIn,
  folded,
  nameField,
  newNameField,
  numberField,
  tableField,
  textField,
} from "../common/fields.js";
import { openForm } from "../common/form.js";
import { quoted } from "../common/format.js";
import { vhostsWith } from "../common/session.js";
import { fallbackField, withWarnings } from "./fallback.js";

export const QUEUE_TYPES = ["classic", "quorum", "stream"];

/** @param {string} value */
export const vhostField = (value) => choiceField("Virtual host", vhostsWith(value), { value, required: true });

/** @param {string} label @param {() => string} vhost @param {import("../common/fields.js").Options} [options] */
export const exchangeField = (label, vhost, options) =>
  nameField(label, (typed) => suggestions(["exchanges", vhost()], typed), options);

/** @param {string} noun @param {string} name @param {boolean} isNew */
const outcome = (noun, name, isNew) =>
  isNew ? `Declared the ${noun} ${quoted(name)}` : `The ${noun} ${quoted(name)} already exists, so nothing was changed`;

/** @param {string} home The virtual host to offer first. @param {(name: string) => unknown} [declared] */
export function declareQueue(home, declared) {
  const vhost = vhostField(home);
  const name = newNameField("Name", { autofocus: true });
  const type = choiceField("Type", [["", "The vhost's default"], ...QUEUE_TYPES]);
  const durable = checkField("Durable", { checked: true, hint: "It survives a restart." });
  const autoDelete = checkField("Auto-delete", { hint: "It goes when its last consumer does." });
  const limits = {
    "x-message-ttl": numberField("Message TTL (ms)"),
    "x-expires": numberField("Delete when unused for (ms)"),
    "x-max-length": numberField("Max length"),
    "x-max-length-bytes": numberField("Max bytes"),
    "x-max-age": textField("Max age", { placeholder: "7D", hint: "Only for a stream. In Y, M, D, h, m or s." }),
    "x-overflow": choiceField("When full", [["", "drop-head"], "reject-publish", "reject-publish-dlx"]),
  };
  const failures = {
    "x-dead-letter-exchange": fallbackField("dead-letter", vhost),
    "x-dead-letter-routing-key": textField("Dead-letter routing key"),
    "x-delivery-limit": numberField("Delivery limit", { min: -1, hint: "-1 means none." }),
    "x-delayed-retry-type": choiceField("Delay retries of", [["", "none"], "all", "returned", "failed"]),
    "x-delayed-retry-min": numberField("First delay (ms)"),
    "x-delayed-retry-max": numberField("Longest delay (ms)"),
  };
  const delivery = {
    "x-max-priority": numberField("Highest priority"),
    "x-consumer-timeout": numberField("Consumer timeout (ms)"),
    "x-deduplication-window": numberField("Drop duplicates for (ms)"),
    "x-single-active-consumer": checkField("Single active consumer"),
  };
  const others = tableField("Other arguments", "argument");
  openForm("Add a queue", {
    fields: [
      name,
      fieldRow(vhost, type, durable, autoDelete),
      folded("Expiry and length", Object.values(limits)),
      folded("Dead letters and retries", Object.values(failures)),
      folded("Delivery", Object.values(delivery)),
      others,
    ],
    submit: "Add queue",
    async run() {
      const named = filledIn({ "x-queue-type": type, ...limits, ...failures, ...delivery });
      const queue = {
        durable: durable.read(),
        auto_delete: autoDelete.read(),
        arguments: combined(others.read(), named),
      };
      const isNew = await put(["queues", vhost.read(), name.read()], queue);
      declared?.(name.read());
      return withWarnings(outcome("queue", name.read(), isNew), vhost.read(), queue.arguments);
    },
  });
}

const ROUTING_TYPES = [
  "direct",
  "topic",
  "fanout",
  "headers",
  "x-consistent-hash",
  "x-modulus-hash",
  "x-random",
  "x-local-random",
];

/** @param {string} home The virtual host to offer first. @param {(name: string) => unknown} [declared] */
export function declareExchange(home, declared) {
  const vhost = vhostField(home);
  const name = newNameField("Name", { autofocus: true });
  const hint = "Direct compares keys, topic matches patterns, and fanout sends to all.";
  const type = choiceField("Type", ROUTING_TYPES, { hint });
  const durable = checkField("Durable", { checked: true, hint: "It survives a restart." });
  const autoDelete = checkField("Auto-delete", { hint: "It goes when its last binding does." });
  const internal = checkField("Internal", { hint: "Only other exchanges send to it." });
  const delayed = checkField("Delayed", { hint: "It holds each message for its x-delay header." });
  const alternate = fallbackField("alternate", vhost);
  const others = tableField("Other arguments", "argument");
  openForm("Add an exchange", {
    fields: [name, fieldRow(vhost, type, durable, autoDelete, internal, delayed), alternate, others],
    submit: "Add exchange",
    async run() {
      const named = {
        ...filledIn({ "alternate-exchange": alternate }),
        ...(delayed.read() && { "x-delayed-type": type.read() }),
      };
      const args = combined(others.read(), named);
      const isNew = await put(["exchanges", vhost.read(), name.read()], {
        type: delayed.read() ? "x-delayed-message" : type.read(),
        durable: durable.read(),
        auto_delete: autoDelete.read(),
        internal: internal.read(),
        arguments: args,
      });
      declared?.(name.read());
      return withWarnings(outcome("exchange", name.read(), isNew), vhost.read(), args);
    },
  });
}
