// A table that the broker filters, sorts and pages, so that its length does not matter.

import { ApiError, get } from "./api.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { empty } from "./parts.js";
import { table } from "./table.js";

/** @import { Child } from "./dom.js" */
/** @import { Query } from "./links.js" */
/** @import { Page } from "./page.js" */
/** @import { Column } from "./table.js" */
/** @import { Paged } from "./types.js" */

const PAGE_SIZE = 50;
const SHORT_PAGE_SIZE = 15;
const TYPING_PAUSE_MILLIS = 150;

/**
 * @template Row
 * @param {Page} page
 * @param {object} list
 * @param {string} list.noun In the plural.
 * @param {string[]} list.path
 * @param {(Column<NoInfer<Row>> | false)[]} list.columns The first gives the usual order.
 * @param {(row: Row) => unknown} list.key
 * @param {() => Child} list.whenEmpty
 * @param {() => Promise<unknown>} [list.prepare] Loads what else the cells need.
 */
export function pagedList(page, { noun, path, columns, key, whenEmpty, prepare }) {
  const sortField = () => page.query.sort || (columns[0] && columns[0].sort) || "name";

  /** @returns {Promise<Paged<Row>>} */
  const load = async () => {
    await prepare?.();
    const filter = { ...filterOf(page), sort: sortField(), sort_reverse: Boolean(page.query.reverse) };
    return loadPage(path, { ...filter, page_size: PAGE_SIZE }, page.query.page);
  };

  /** @param {Paged<Row>} result */
  const draw = (result) => {
    if (result.total_count === 0) return whenEmpty();
    if (result.items.length === 0)
      return empty(`No ${noun} match`, "Shorten the filter, or choose another virtual host.");
    /** @param {string} sort @param {boolean} reverse */
    const change = (sort, reverse) => page.setQuery({ sort, reverse, page: null });
    const order = { field: sortField(), reverse: Boolean(page.query.reverse), change };
    const first = (result.page - 1) * PAGE_SIZE;
    const turn = (/** @type {number} */ step) => page.setQuery({ page: result.page + step });
    return [
      table(columns, result.items, { key, order }),
      pager(first, result.items.length, result.filtered_count, turn),
    ];
  };

  return h(
    "section",
    { class: "card list", "aria-label": `List of ${noun}` },
    filterBar(page, noun),
    page.live(load, draw),
  );
}

/** @template Row @param {string[]} path @param {Query} query @param {string | undefined} wanted @returns {Promise<Paged<Row>>} */
async function loadPage(path, query, wanted) {
  const number = Number(wanted) || 1;
  try {
    return await get(path, { ...query, page: number });
  } catch (error) {
    // The list has shrunk, and the page is past its end.
    if (number === 1 || !(error instanceof ApiError) || error.status !== 400) throw error;
    return get(path, { ...query, page: 1 });
  }
}

/**
 * A list within an object's page, such as its bindings.
 * @template Row
 * @param {Page} page @param {string} name What the address calls its page number.
 * @param {string[]} path @param {(rows: Row[]) => Child} draw @param {Query} [query]
 * @returns {Promise<Child>} Nothing, if the list is empty.
 */
export async function shortList(page, name, path, draw, query) {
  /** @type {Paged<Row>} */
  const result = await loadPage(path, { ...query, page_size: SHORT_PAGE_SIZE }, page.query[name]);
  const { items, filtered_count: total } = result;
  const turn = (/** @type {number} */ step) => page.setQuery({ [name]: result.page + step });
  return (
    total > 0 && [
      draw(items),
      total > items.length && pager((result.page - 1) * SHORT_PAGE_SIZE, items.length, total, turn),
    ]
  );
}

/** What the filter bar asks of the API. @param {Page} page */
export const filterOf = ({ query: { name, regex } }) => ({ name, use_regex: Boolean(name && regex) });

/** @param {Page} page @param {string} noun */
export function filterBar(page, noun) {
  let timer = 0;
  const apply = () => page.setQuery({ name: name.value, regex: regex.checked, page: null });
  const oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(apply, TYPING_PAUSE_MILLIS);
  };
  const label = `Filter ${noun}`;
  const name = h("input", { type: "search", "aria-label": label, placeholder: label, value: page.query.name, oninput });
  const regex = h("input", { type: "checkbox", checked: Boolean(page.query.regex), oninput });
  return h("search", { class: "filter" }, name, h("label", { class: "check" }, regex, "Regex"));
}

/** @param {number} first @param {number} shown @param {number} total @param {(step: number) => unknown} turn */
export function pager(first, shown, total, turn) {
  /** @param {string} label @param {number} step @param {boolean} disabled */
  const turner = (label, step, disabled) =>
    shown < total && h("button", { type: "button", class: "small", disabled, onclick: () => turn(step) }, label);
  return h(
    "footer",
    { class: "pager" },
    h("span", {}, `${count(first + 1)}–${count(first + shown)} of ${count(total)}`),
    turner("Previous", -1, first === 0),
    turner("Next", 1, first + shown >= total),
  );
}
