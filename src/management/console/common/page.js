// What a view is given: its address, and regions that keep themselves up to date until the user leaves.

import { ApiError, reasonOf } from "./api.js";
import { h, holdsSelection, patch } from "./dom.js";
import { href } from "./links.js";
import { empty } from "./parts.js";

/** @import { Child } from "./dom.js" */
/** @import { Query } from "./links.js" */

const REFRESH_MILLIS = 2000;
/** A rate takes two looks, so the second comes early. */
const FIRST_REFRESH_MILLIS = 1100;

export class Page {
  #left = false;
  #hash;
  /** @type {(() => Promise<void>)[]} */
  #regions = [];
  /** @type {(() => unknown)[]} */
  #followers = [];

  /** @param {string} hash */
  constructor(hash) {
    this.#hash = hash;
    const [path, ...query] = hash.slice(1).split("?");
    /** The view's name, and then those of its object. */
    this.segments = path.split("/").filter(Boolean).map(decode);
    this.query = Object.fromEntries(new URLSearchParams(query.join("?")));
  }

  /** The virtual host that the view is confined to, or nothing for all. */
  get vhost() {
    return this.query.vhost ?? "";
  }

  /** Notes a filter or a choice in the address, and shows its effect. @param {Query} changes */
  async setQuery(changes) {
    // Typing is applied after a pause, by when the user may have gone elsewhere.
    if (this.#left || location.hash !== this.#hash) return;
    for (const [name, value] of Object.entries(changes)) this.query[name] = value ? String(value) : "";
    history.replaceState(null, "", href(this.segments, this.query));
    this.#hash = location.hash;
    await this.refresh();
  }

  async refresh() {
    await Promise.all(this.#regions.map((update) => update()));
  }

  /** For what holds still while time passes, but must follow the user's own actions. @param {() => unknown} follower */
  whenChanged(follower) {
    this.#followers.push(follower);
  }

  async changed() {
    await Promise.all([this.refresh(), ...this.#followers.map((follower) => follower())]);
  }

  leave() {
    this.#left = true;
  }

  /** Goes on after `leave`, unless the address has changed meanwhile. Says whether it did. */
  resume() {
    this.#left = location.hash !== this.#hash;
    void this.refresh();
    return !this.#left;
  }

  /**
   * A region that loads and draws itself again and again. Inputs belong outside it.
   * @template T @param {() => Promise<T>} load @param {(data: T) => Child} draw
   */
  live(load, draw) {
    const region = h("div", { class: "stack", "aria-busy": "true" });
    let latest = 0;
    let timer = 0;

    /** @param {number} turn */
    const fetchContent = async (turn) => {
      try {
        const data = await load();
        return turn === latest ? draw(data) : undefined;
      } catch (error) {
        if (!(error instanceof ApiError)) reportError(error);
        // The shell says that the broker is out of reach, and the last figures stay.
        // So they do when the login ends, with whatever was typed among them.
        else if (error.isOutage || this.#left) return undefined;
        return failure(error);
      }
    };

    /** @param {boolean} asked Whether the user did something, rather than time passing. */
    const update = async (asked) => {
      clearTimeout(timer);
      if (this.#left) return;
      const turn = ++latest;
      const started = performance.now();
      const content = asked || !document.hidden ? await fetchContent(turn) : undefined;
      if (turn !== latest) return;
      if (content !== undefined && (asked || !holdsSelection(region))) {
        patch(region, content);
        region.removeAttribute("aria-busy");
      }
      // What is costly to answer is asked for less often.
      const pause = turn === 1 ? FIRST_REFRESH_MILLIS : REFRESH_MILLIS;
      timer = setTimeout(update, Math.max(pause, 4 * Math.min(performance.now() - started, 3000)), false);
    };

    this.#regions.push(() => update(true));
    void update(true);
    return region;
  }
}

/** @param {string} segment */
function decode(segment) {
  try {
    return decodeURIComponent(segment);
  } catch {
    // Typed by hand, with a bare percent sign.
    return segment;
  }
}

/** @param {unknown} error */
function failure(error) {
  const status = error instanceof ApiError ? error.status : 0;
  if (status === 404) return empty("Not found", "It does not exist, or no longer does.");
  return empty(status === 401 ? "Not allowed" : "This cannot be shown", reasonOf(error));
}
