// Numbers and times, as people read them.

import { LongNumber, isNumber } from "./json.js";

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const tenths = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });

/** What stands for a figure that the broker does not have. */
export const NONE = "–";

/** @typedef {number | null | undefined} Figure */

/** @param {(value: number) => string} format @returns {(value: Figure) => string} */
const orNone = (format) => (value) => (isNumber(value) ? format(Number(value)) : NONE);

/** @param {[size: number, name: string][]} units Smallest first. */
const inUnits = (units) =>
  orNone((value) => {
    const [size, name] = units.findLast((unit) => value >= unit[0] * 0.9995) ?? units[0];
    return value === 0 ? "0" : `${short.format(value / size)} ${name}`;
  });

/** @param {Figure | LongNumber} value */
export const count = (value) =>
  value instanceof LongNumber ? whole.format(BigInt(String(value))) : orNone(whole.format)(value);
export const brief = orNone(compact.format);
export const rate = orNone((value) => `${(value < 100 ? tenths : whole).format(value)}/s`);
export const percent = orNone((share) => `${(share < 0.1 ? tenths : whole).format(share * 100)}%`);
export const bytes = inUnits(["B", "KiB", "MiB", "GiB", "TiB"].map((name, power) => [1024 ** power, name]));
const duration = inUnits([
  [1, "µs"],
  [1e3, "ms"],
  [1e6, "s"],
  [60e6, "min"],
  [3600e6, "h"],
  [86400e6, "d"],
]);
export const micros = orNone((value) => (value > 0 && value < 1 ? "<1 µs" : duration(value)));
export const millis = orNone((value) => micros(value * 1000));

/** The time of day, from milliseconds since 1970. */
export const clock = orNone((time) => new Date(time).toLocaleTimeString("en-GB"));
export const moment = orNone((time) => `${new Date(time).toLocaleDateString("sv")} ${clock(time)}`);

/** @param {number} number @param {string} noun */
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** A name with a mark for each space that would not be seen: at an end, or beside another. @param {string} name */
export const visible = (name) => name.replaceAll(/^\s+|\s+$|\s{2,}/g, (spaces) => "␣".repeat(spaces.length));

/** A name within a sentence. @param {string} name */
export const quoted = (name) => `“${visible(name)}”`;

/** A header's or an argument's value. @param {unknown} value */
export const literal = (value) => (typeof value === "string" && value !== "" ? visible(value) : JSON.stringify(value));

/** @param {string} name */
export const exchangeName = (name) => visible(name) || "(default)";
