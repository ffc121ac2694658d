// Figures over time: the broker's own history, or what a page has seen of one object since it was opened.

import { firstPage, get, within } from "./api.js";
import { chart } from "./chart.js";
import { brief, clock, count, micros, rate } from "./format.js";
import { segments } from "./parts.js";

/** @import { Chart } from "./chart.js" */
/** @import { Figure } from "./format.js" */
/** @import { Page } from "./page.js" */
/** @import { Sample } from "./types.js" */

const MINUTE = 60_000;
/** The history is asked for no more points than this. */
const POINTS_MAX = 720;
const KEPT_MILLIS = 10 * MINUTE;
/** Samples that lie further apart are not joined. */
const GAP_MILLIS = 15_000;

export const RATES = { format: rate, formatTick: brief };
export const COUNTS = { format: count, formatTick: brief };
export const TIMES = { format: micros, log: true };

/** @template {{ timestamp: number, length?: number }} Point */
export class Timeline {
  /** @type {Point[]} */
  points = [];
  /** The spans to choose from, by their minutes. @type {Record<number, string>} */
  spans = { 1: "1 min", 5: "5 min", 10: "10 min" };

  /** @param {Page} page */
  constructor(page) {
    this.page = page;
  }

  /** @param {Point[]} points Oldest first. */
  add(...points) {
    // If the wall clock has been set back, the chart starts again.
    if ((points.at(-1)?.timestamp ?? Infinity) < (this.points.at(-1)?.timestamp ?? 0) - GAP_MILLIS) this.points = [];
    const known = this.points.at(-1)?.timestamp ?? 0;
    const all = [...this.points, ...points.filter(({ timestamp }) => timestamp > known)];
    const newest = all.at(-1)?.timestamp ?? 0;
    this.points = all.filter(({ timestamp }) => timestamp >= newest - KEPT_MILLIS);
  }

  get minutes() {
    return Object.hasOwn(this.spans, this.page.query.minutes) ? Number(this.page.query.minutes) : 1;
  }

  /** The first and the last time on show. */
  get range() {
    const to = this.points.at(-1)?.timestamp ?? Date.now();
    // A chart that has only just begun spans less, so that it is not mostly blank.
    const age = to - (this.points[0]?.timestamp ?? to);
    return { from: to - ([MINUTE / 5, MINUTE / 3].find((span) => age <= span) ?? this.minutes * MINUTE), to };
  }

  get shown() {
    const { from, to } = this.range;
    return this.points.filter(({ timestamp }) => timestamp >= from && timestamp <= to);
  }

  spanChoice() {
    return segments("Time span", this.spans, String(this.minutes), (minutes) => this.page.setQuery({ minutes }));
  }

  /**
   * @param {string} label @param {Pick<Chart, "format" | "formatTick" | "log">} scale
   * @param {Record<string, (point: Point, previous?: Point) => Figure>} lines
   */
  chart(label, scale, lines) {
    const [{ from, to }, shown] = [this.range, this.shown];
    const slots = shown.flatMap((point, index) => {
      const { timestamp, length = 0 } = point;
      const isAfterGap = index > 0 && timestamp - length / 1000 - shown[index - 1].timestamp > GAP_MILLIS;
      return [...(isAfterGap ? [{ timestamp: timestamp - GAP_MILLIS, point: undefined }] : []), { timestamp, point }];
    });
    const stride = (to - from) / 4;
    const ticks = [0, 1, 2, 3].map((step) => (Math.ceil(from / stride) + step) * stride);
    return chart({
      ...scale,
      label,
      xs: slots.map(({ timestamp }) => timestamp),
      axis: { from, to, ticks: ticks.filter((tick) => tick < to - stride / 4), format: clock },
      series: Object.entries(lines).map(([name, read]) => ({
        name,
        values: slots.map(({ point }, index) => point && read(point, slots[index - 1]?.point)),
      })),
      whenEmpty: this.points.length > 1 || this.page.query.at ? "Nothing happened in this time" : "Measuring…",
    });
  }
}

/** @extends {Timeline<Sample>} */
export class BrokerHistory extends Timeline {
  /** @override */
  spans = { 1: "1 min", 5: "5 min", 10: "10 min", 60: "1 h", 1440: "1 day" };
  /** Says what the points are of. */
  #loaded = "";

  /** @override */
  get range() {
    const [at, half] = [new Date(this.page.query.at).getTime(), (this.minutes * MINUTE) / 2];
    // The choice names a whole minute.
    return Number.isNaN(at) ? super.range : { from: at + MINUTE / 2 - half, to: at + MINUTE / 2 + half };
  }

  /** @param {string} vhost */
  async load(vhost) {
    const [path, span, { at }] = [within("history", vhost), this.minutes * MINUTE, this.page.query];
    const isLive = !at && span <= KEPT_MILLIS;
    const step = isLive ? 1 : Math.ceil(span / 1000 / POINTS_MAX);
    // Other points are loaded again once a step has passed.
    const wanted = isLive ? "live" : JSON.stringify([at, span, Math.floor(Date.now() / 1000 / step)]);
    if (wanted === this.#loaded) {
      if (isLive) this.add(...(await get(path, { since: this.points.at(-1)?.timestamp })));
      return;
    }
    // The browser's clock may differ from the broker's.
    const newest = await firstPage(path, 1, { sort_reverse: true, columns: "timestamp" });
    const now = newest.items[0]?.timestamp ?? Date.now();
    const { from, to } = at ? this.range : { from: now - Math.max(span, KEPT_MILLIS), to: undefined };
    // A `since` that is in the future would give the whole day.
    const points = from > now ? [] : await get(path, { since: Math.max(0, from), until: to && Math.max(0, to), step });
    [this.points, this.#loaded] = [points, wanted];
  }

  ratesChart() {
    return this.chart("Message rates", RATES, {
      Published: ({ rates }) => rates.publish,
      Delivered: ({ rates }) => rates.deliver_get,
      Acked: ({ rates }) => rates.ack,
      Redelivered: ({ rates }) => rates.redeliver,
      Unroutable: ({ rates }) => rates.unroutable,
    });
  }

  depthChart() {
    return this.chart("Queued messages", COUNTS, {
      Ready: (sample) => sample.messages_ready,
      Unacked: (sample) => sample.messages_unacknowledged,
      Delayed: (sample) => sample.messages_delayed,
    });
  }
}

/** @template T @typedef {T & { timestamp: number }} Seen */

/**
 * @template T
 * @extends {Timeline<Seen<T>>}
 */
export class Watch extends Timeline {
  #hasLooked = false;

  /** Loads the object, and remembers it for the charts. @param {string[]} path */
  async load(path) {
    /** @type {T} */
    const object = await get(path);
    // The broker starts to measure rates at the first look, and until then they read zero.
    if (this.#hasLooked) this.add({ ...object, timestamp: Date.now() });
    this.#hasLooked = true;
    return object;
  }
}
