// A form may stay open while somebody else changes its object, and the API only replaces objects whole. So a form reads
// its object when it opens and again when it saves, and carries over only what the user has edited.

import { ApiError, named } from "./api.js";

/** @import { Table } from "./types.js" */

/** Saving would bring back what somebody has deleted. @template Row @param {Row | undefined} row @param {string} name */
export function unlessDeleted(row, name) {
  if (row === undefined) throw new ApiError(404, `“${name}” no longer exists, so nothing was saved.`);
  return row;
}

/** @template {{ name: string }} Row @param {string[]} path A list's. @param {string} name @returns {Promise<Row>} */
export async function latest(path, name) {
  /** @type {Row[]} */
  const [row] = await named(path, [name]);
  return unlessDeleted(row, name);
}

/**
 * @param {Table} current What the broker has now.
 * @param {Table} opened What the form held when it opened. @param {Table} edited What it holds now.
 * @returns {Table}
 */
export function withEdits(current, opened, edited) {
  const keys = Object.keys({ ...opened, ...edited });
  const changed = keys.filter((key) => JSON.stringify(opened[key]) !== JSON.stringify(edited[key]));
  const merged = { ...current, ...Object.fromEntries(changed.map((key) => [key, edited[key]])) };
  return Object.fromEntries(Object.entries(merged).filter(([, value]) => value !== undefined));
}

/** The same for tags. @param {string[]} current @param {string[]} opened @param {string[]} edited */
export function withEditedTags(current, opened, edited) {
  const kept = current.filter((tag) => edited.includes(tag) || !opened.includes(tag));
  return [...new Set([...kept, ...edited.filter((tag) => !opened.includes(tag))])];
}
