// Line charts. The lines stretch with the page, and the labels are ordinary text, so nothing needs measuring.

import { custom, h, patch, svg } from "./dom.js";

/** @import { Figure } from "./format.js" */

/**
 * @typedef {object} Chart
 * @property {string} label
 * @property {number[]} xs Ascending.
 * @property {{ from: number, to: number, ticks: number[], format: (x: number) => string }} axis
 * @property {{ name: string, values: Figure[] }[]} series A value for each of `xs`. A missing one leaves a gap.
 * @property {(value: Figure) => string} format
 * @property {(value: Figure) => string} [formatTick]
 * @property {boolean} [log]
 * @property {boolean} [readsLatest] Whether the legend shows the last values while nothing is pointed at.
 * @property {string} whenEmpty
 */

/** @param {Chart} model */
export const chart = (model) => custom("line-chart", model);

/** The style sheet has five. @param {number} index */
const colour = (index) => `series-${index % 5}`;

/** Round values that span the data, and how far up a value lies, from 0 to 1. @param {number[]} values @param {boolean} log */
function verticalScale(values, log) {
  const most = Math.max(1, ...values);
  if (log) {
    const low = Math.floor(Math.log10(Math.max(1, Math.min(most, ...values))));
    const decades = Math.max(1, Math.ceil(Math.log10(most)) - low);
    const stride = Math.ceil(decades / 5);
    const steps = Math.ceil(decades / stride);
    const ticks = Array.from({ length: steps + 1 }, (_, step) => 10 ** (low + step * stride));
    return { ticks, height: (/** @type {number} */ value) => Math.max(0, Math.log10(value) - low) / (steps * stride) };
  }
  const magnitude = 10 ** Math.floor(Math.log10(Math.max(most / 4, 1)));
  const stride = magnitude * ([1, 2, 5].find((factor) => factor * magnitude * 4 >= most) ?? 10);
  const steps = Math.ceil(most / stride);
  const ticks = Array.from({ length: steps + 1 }, (_, step) => step * stride);
  return { ticks, height: (/** @type {number} */ value) => value / (steps * stride) };
}

/** @param {Chart} model @param {number} x From 0 to 100. */
const across = ({ axis }, x) => ((x - axis.from) / (axis.to - axis.from)) * 100;

/** The unbroken stretches of a series, as points. @param {Chart} model @param {Figure[]} values @param {(value: number) => number} height */
function stretches(model, values, height) {
  /** @type {[x: string, y: string][][]} */
  const runs = [[]];
  values.forEach((value, index) => {
    if (typeof value !== "number") runs.push([]);
    else runs.at(-1)?.push([across(model, model.xs[index]).toFixed(2), (100 - height(value) * 100).toFixed(2)]);
  });
  return runs.filter((run) => run.length > 0);
}

/** @param {Chart} model @param {number | undefined} pointed The index under the pointer. */
function draw(model, pointed) {
  const { series, axis, format, formatTick = format, log = false, readsLatest = true } = model;
  const known = series.flatMap(({ values }) => values).filter((value) => typeof value === "number");
  const { ticks, height } = verticalScale(known, log);

  const lines = series.map(({ values }, index) => {
    const runs = stretches(model, values, height);
    // A step of no length makes a lone point show as a dot.
    const line = runs.map((run) => `M${run.join("L")}h0`).join("");
    const area = runs.map((run) => `M${run[0][0]},100L${run.join("L")}V100Z`).join("");
    return svg(
      "g",
      { class: colour(index) },
      !log && svg("path", { class: "area", d: area }),
      svg("path", { d: line }),
    );
  });
  const legend = series.map(({ name, values }, index) =>
    h(
      "span",
      { class: colour(index) },
      name,
      h("strong", {}, (readsLatest || pointed !== undefined) && format(values.at(pointed ?? -1))),
    ),
  );
  const plot = h(
    "div",
    { class: "plot" },
    ticks.map((tick) =>
      h(
        "div",
        { class: "rule", style: `bottom: ${height(tick) * 100}%` },
        h("span", {}, known.length > 0 && formatTick(tick)),
      ),
    ),
    axis.ticks.map((x) => h("span", { class: "mark", style: `left: ${across(model, x)}%` }, axis.format(x))),
    svg(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": model.label },
      lines.toReversed(),
    ),
    known.length === 0 && h("p", {}, model.whenEmpty),
    pointed !== undefined &&
      h(
        "div",
        { class: "cursor", style: `left: ${across(model, model.xs[pointed])}%` },
        h("span", {}, axis.format(model.xs[pointed])),
      ),
  );
  return [h("div", { class: "legend" }, legend), plot];
}

class LineChart extends HTMLElement {
  /** @type {Chart | undefined} */
  #model;
  /** How far across the plot the pointer is, from 0 to 100. @type {number | undefined} */
  #pointer;

  constructor() {
    super();
    this.addEventListener("pointermove", ({ clientX }) => {
      const box = this.querySelector(".plot")?.getBoundingClientRect();
      this.#pointer = box && ((clientX - box.left) / box.width) * 100;
      this.#draw();
    });
    this.addEventListener("pointerleave", () => {
      this.#pointer = undefined;
      this.#draw();
    });
  }

  /** @param {Chart} model */
  set model(model) {
    this.#model = model;
    if (this.isConnected) this.#draw();
  }

  connectedCallback() {
    this.#draw();
  }

  #draw() {
    const [model, pointer] = [this.#model, this.#pointer];
    if (!model) return;
    const distances = pointer === undefined ? [] : model.xs.map((x) => Math.abs(across(model, x) - pointer));
    patch(this, draw(model, distances.length > 0 ? distances.indexOf(Math.min(...distances)) : undefined));
  }
}

customElements.define("line-chart", LineChart);
