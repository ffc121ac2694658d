// The message whose path the map shows. It lives in the address, so a path can be linked to.

import { exchangeField } from "../actions/declare.js";
import { missingText } from "../actions/fallback.js";
import { publish } from "../actions/publish.js";
import { named, post, reasonOf } from "../common/api.js";
import { h } from "../common/dom.js";
import { tableField, textField } from "../common/fields.js";
import { plural, quoted } from "../common/format.js";
import { parseExactly } from "../common/json.js";
import { queueLink } from "../common/links.js";
import { announce } from "../common/parts.js";

/** @import { Page } from "../common/page.js" */
/** @import { Exchange, Explanation, Table } from "../common/types.js" */

/** @typedef {{ route?: Explanation, problem?: string, start?: Exchange }} Trace */

const TYPING_PAUSE_MILLIS = 100;
const QUEUES_NAMED = 8;

/** @param {string | undefined} text @returns {Table} */
function parseHeaders(text) {
  try {
    return { ...parseExactly(text || "{}") };
  } catch {
    // The address was edited by hand, and the form shows that there are none.
    return {};
  }
}

export class Probe {
  #page;
  #vhost;
  #exchange;
  #key;
  #headers;
  #timer = 0;

  /** @param {Page} page @param {string} vhost */
  constructor(page, vhost) {
    this.#page = page;
    this.#vhost = vhost;
    this.#exchange = exchangeField("Exchange", () => vhost, {
      value: page.query.exchange,
      placeholder: "Choose one",
      required: true,
    });
    this.#key = textField("Routing key", { value: page.query.key, placeholder: "eu.order.created" });
    this.#headers = tableField("Headers", "header", parseHeaders(page.query.headers));
    const oninput = () => {
      clearTimeout(this.#timer);
      this.#timer = setTimeout(() => this.#apply(), TYPING_PAUSE_MILLIS);
    };
    const onsubmit = (/** @type {Event} */ event) => {
      event.preventDefault();
      try {
        publish(vhost, this.#exchangeName, { key: this.#key.read(), headers: this.#headers.read() });
      } catch (error) {
        announce(reasonOf(error));
      }
    };
    const send = h("button", { type: "submit" }, "Send a message");
    this.node = h(
      "form",
      { class: "probe", "aria-label": "Trace a message", oninput, onsubmit },
      this.#exchange.node,
      this.#key.node,
      this.#headers.node,
      send,
    );
  }

  get #exchangeName() {
    return this.#exchange.read() === "amq.default" ? "" : this.#exchange.read();
  }

  /** Starts the message there, unless the user has chosen an exchange. @param {string} name */
  offer(name) {
    if (this.#exchange.read()) return;
    this.startAt(name);
  }

  /** @param {string} name */
  startAt(name) {
    this.#exchange.input.value = name || "amq.default";
    this.#key.input.focus();
    void this.#apply();
  }

  #apply() {
    const query = { exchange: this.#exchange.read(), key: this.#key.read() };
    try {
      const headers = this.#headers.read();
      return this.#page.setQuery({ ...query, headers: Object.keys(headers).length > 0 && JSON.stringify(headers) });
    } catch {
      // A header is half typed, which `trace` reports.
      return this.#page.setQuery(query);
    }
  }

  /** @returns {Promise<Trace>} */
  async trace() {
    const [segment, name, vhost] = [this.#exchange.read(), this.#exchangeName, this.#vhost];
    if (!segment) return {};
    /** @type {Exchange[]} */
    const [start] = await named(["exchanges", vhost], [name]);
    if (!start) return { problem: `There is no exchange named ${quoted(name)}.` };
    try {
      return {
        start,
        route: await post(["exchanges", vhost, segment, "explain"], {
          routing_key: this.#key.read(),
          headers: this.#headers.read(),
        }),
      };
    } catch (error) {
      return { problem: reasonOf(error) };
    }
  }
}

/** @param {string} tone @param {import("../common/dom.js").Child[]} words */
const say = (tone, ...words) => h("p", { class: `verdict ${tone}`, role: "status" }, words);

/** Where the message would end up, in a sentence. @param {string} vhost @param {Trace} trace */
export function verdict(vhost, { route, problem, start }) {
  if (problem) return say("warn", problem);
  if (!route) return say("", "Choose an exchange and type a routing key to see where a message would go.");
  const { queues, routed, reason, exchanges } = route;
  const isDelayed = exchanges.some(({ outcome }) => outcome === "delayed");
  const links = [
    queues.slice(0, QUEUES_NAMED).map((name, index) => [index > 0 && ", ", queueLink(vhost, name)]),
    queues.length > QUEUES_NAMED && ", …",
  ];
  if (start?.internal) {
    const passedOn = queues.length > 0 && [" What another exchange passes to it goes on to ", links, "."];
    return say(
      "warn",
      h("strong", {}, "Clients cannot publish here. "),
      `${quoted(start.name)} is an internal exchange.`,
      passedOn,
    );
  }
  if (isDelayed) return say("good", "It waits for its x-delay, and is routed then.");
  if (routed) return say("good", h("strong", {}, `Reaches ${plural(queues.length, "queue")}: `), links);
  const missing = start?.alternate_exchange_missing && ` ${missingText("alternate", start.alternate_exchange ?? "")}`;
  return say("warn", h("strong", {}, "Reaches no queue. "), reason, missing);
}
