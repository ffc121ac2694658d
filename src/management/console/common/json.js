// JSON whose numbers stay exact. JavaScript's hold about 16 digits, and a header or an argument may have 19.

/** A whole number that is too long for JavaScript. It is rounded in sums, and exact as text and as JSON. */
export class LongNumber extends Number {
  #digits;

  /** @param {string} digits */
  constructor(digits) {
    super(digits);
    this.#digits = digits;
  }

  toString() {
    return this.#digits;
  }

  toJSON() {
    return /** @type {JSON & { rawJSON: (text: string) => unknown }} */ (JSON).rawJSON(this.#digits);
  }
}

/** @param {unknown} value @returns {value is number | LongNumber} */
export const isNumber = (value) => typeof value === "number" || value instanceof LongNumber;

/** @param {string} text */
export const isWhole = (text) => /^-?\d+$/.test(text);

/** @param {string} text @param {(value: number, source: string) => unknown} read */
const parseNumbers = (text, read) =>
  JSON.parse(text, (_, value, /** @type {{ source: string } | undefined} */ context = undefined) =>
    typeof value === "number" && context ? read(value, context.source) : value,
  );

/** @param {number} value @param {string} source */
const keepDigits = (value, source) =>
  isWhole(source) && !Number.isSafeInteger(value) ? new LongNumber(source) : value;

/** Reads what the broker wrote. Looking at each number is slow, and seldom needed. @param {string} text */
export const parseExactly = (text) =>
  /(?<![\d.])\d{16}/.test(text) ? parseNumbers(text, keepDigits) : JSON.parse(text);

/** @param {string} number */
const significantDigits = (number) => number.replaceAll(/e.*|\D/gi, "").replaceAll(/^0+|0+$/g, "");

/** Reads what the user typed, and throws a RangeError for a number that the broker would round. @param {string} text */
export const parseTyped = (text) =>
  parseNumbers(text, (value, source) => {
    const fits = isWhole(source)
      ? BigInt.asIntN(64, BigInt(source)) === BigInt(source)
      : significantDigits(source) === significantDigits(value.toExponential());
    if (!fits) throw new RangeError(`${source} has too many digits to be kept exactly.`);
    return keepDigits(value, source);
  });
