import { h } from "./dom.js";
import { NONE } from "./format.js";
import { marked } from "./parts.js";

/** @import { Child } from "./dom.js" */

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} title
 * @property {(row: Row) => Child} cell
 * @property {string} [sort] The field that the API sorts it by.
 * @property {boolean} [numeric]
 * @property {boolean} [minor] Left out on a phone.
 * @property {boolean} [control] It holds buttons, and its title is only read aloud.
 */

/** @typedef {{ field: string, reverse: boolean, change: (field: string, reverse: boolean) => unknown }} Order */

/**
 * @template Row
 * @param {(Column<NoInfer<Row>> | false)[]} columns @param {Row[]} rows
 * @param {{ key?: (row: Row) => unknown, order?: Order, stacked?: boolean }} [options] On a phone, a stacked table
 *   has a line for each cell, and leaves none out.
 */
export function table(columns, rows, { key, order, stacked } = {}) {
  const shown = columns.filter((column) => column !== false);
  const head = h(
    "tr",
    {},
    shown.map((column) => headCell(column, order)),
  );
  const body = rows.map((row) =>
    h(
      "tr",
      { "data-key": key && JSON.stringify(key(row)) },
      shown.map((column) => bodyCell(column, row)),
    ),
  );
  const whole = h("table", { class: stacked && "stacked" }, h("thead", {}, head), h("tbody", {}, body));
  return h("div", { class: "scroller" }, whole);
}

/** @template Row @param {Column<Row>} column */
const classesOf = ({ numeric, minor, control }) =>
  [numeric && "numeric", minor && "minor", control && "control"].filter(Boolean).join(" ");

/** @template Row @param {Column<Row>} column @param {Row} row */
function bodyCell(column, row) {
  const content = column.cell(row);
  const isNothing = column.numeric && (content === "0" || content === "0/s" || content === NONE);
  const attributes = { class: classesOf(column) + (isNothing ? " faint" : ""), "data-title": column.title };
  return h("td", attributes, marked(content));
}

/** @template Row @param {Column<Row>} column @param {Order} [order] */
function headCell(column, order) {
  const { title, sort, numeric = false } = column;
  const attributes = { scope: "col", class: classesOf(column) };
  if (!order || !sort) return h("th", attributes, h("span", { class: column.control && "unseen" }, title));
  const isSorted = order.field === sort;
  const onclick = () => order.change(sort, isSorted ? !order.reverse : numeric);
  const direction = isSorted && (order.reverse ? "descending" : "ascending");
  return h("th", { ...attributes, "aria-sort": direction }, h("button", { type: "button", onclick }, title));
}
