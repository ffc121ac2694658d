// Ways to show a latency histogram.

import { chart } from "./chart.js";
import { count, micros } from "./format.js";

/** @import { Column } from "./table.js" */
/** @import { Distribution, Sample, Measure, Summary } from "./types.js" */

/** @type {[title: string, field: keyof Summary][]} */
const PERCENTILES = [
  ["p50", "p50"],
  ["p90", "p90"],
  ["p99", "p99"],
  ["p99.9", "p999"],
  ["Max", "max"],
];

/** @template Row @param {(row: Row) => Summary | null | undefined} summaryOf @returns {Column<Row>[]} */
export const percentileColumns = (summaryOf) => [
  { title: "Count", numeric: true, minor: true, cell: (row) => count(summaryOf(row)?.count) },
  ...PERCENTILES.map(([title, field]) => ({
    title,
    numeric: true,
    minor: field === "p90" || field === "p999",
    cell: (/** @type {Row} */ row) => micros(summaryOf(row)?.[field]),
  })),
];

/**
 * The lines of a chart over time. Percentiles do not add up, so without a reactor each line follows the slowest.
 * @param {Measure} measure @param {number} [reactor]
 */
export function percentileLines(measure, reactor) {
  /** @param {keyof Summary} field */
  const line = (field) => (/** @type {Sample} */ sample) => {
    const load = reactor === undefined ? sample : sample.reactors?.[reactor];
    return load?.[measure]?.[field];
  };
  return { p50: line("p50"), p99: line("p99"), "p99.9": line("p999"), Max: line("max") };
}

const STEPS_PER_NINE = 20;

/** The time at each percentile, given as a number of nines: 2 is 99%. @param {Distribution | null | undefined} distribution @param {number[]} nines */
function timesAt(distribution, nines) {
  if (!distribution?.buckets?.length) return [];
  let sum = 0;
  const reached = distribution.buckets.map(([bound, number]) => ({ bound, upTo: (sum += number) }));
  return nines.map((x) => {
    const bucket = reached.find(({ upTo }) => upTo >= sum * (1 - 10 ** -x));
    return Math.min(bucket?.bound ?? Infinity, distribution.max);
  });
}

/**
 * Whole distributions, with both axes logarithmic so that the tail has room.
 * @param {string} label @param {Record<string, Distribution | null | undefined>} distributions @param {string} whenEmpty
 */
export function distributionChart(label, distributions, whenEmpty) {
  const most = Math.max(100, ...Object.values(distributions).map((distribution) => distribution?.count ?? 0));
  const to = Math.min(Math.ceil(Math.log10(most)), 6);
  const xs = Array.from({ length: to * STEPS_PER_NINE + 1 }, (_, step) => step / STEPS_PER_NINE);
  const ticks = Array.from({ length: to }, (_, nines) => nines);
  return chart({
    label,
    xs,
    axis: { from: 0, to, ticks, format: (x) => `${(100 - 10 ** (2 - x)).toFixed(Math.max(0, Math.ceil(x) - 2))}%` },
    series: Object.entries(distributions).map(([name, distribution]) => ({ name, values: timesAt(distribution, xs) })),
    format: micros,
    log: true,
    readsLatest: false,
    whenEmpty,
  });
}
