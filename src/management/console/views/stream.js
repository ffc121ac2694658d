// The parts of a queue's page that only a stream has.

import { get, reasonOf, remove } from "../common/api.js";
import { h, replace } from "../common/dom.js";
import { confirm } from "../common/form.js";
import { bytes, count, quoted } from "../common/format.js";
import { shortList } from "../common/list.js";
import { messageView } from "../common/message.js";
import { button, card, code, empty, note, stats } from "../common/parts.js";
import { BODY_BYTES_MAX, PAGE_SIZE } from "../common/peek.js";
import { table } from "../common/table.js";

/** @import { Page } from "../common/page.js" */
/** @import { Queue, StoredOffset, StreamPeek } from "../common/types.js" */

/** @param {Queue} stream */
export const streamStats = (stream) =>
  stats([
    ["Stored", count(stream.messages_ready)],
    ["Size", bytes(stream.message_bytes_ready)],
    ["First offset", count(stream.first_offset)],
    ["Next offset", count(stream.next_offset)],
    ["Consumers", count(stream.consumers)],
    ["Largest lag", count(stream.max_lag)],
  ]);

/** @param {Page} page @param {string[]} path The stream's. */
export async function offsetsCard(page, path) {
  /** @param {StoredOffset} row */
  const forget = ({ name }) =>
    confirm("Forget", "offset", name, "The next consumer of this name starts where it asks to.", async () => {
      await remove([...path, "offsets", name]);
      return `Forgot the offset of ${quoted(name)}`;
    });
  /** @param {StoredOffset[]} rows */
  const draw = (rows) =>
    table(
      [
        { title: "Name", cell: (row) => row.name },
        { title: "Resumes at", numeric: true, cell: (row) => count(row.next_offset) },
        { title: "Lag", numeric: true, cell: (row) => count(row.lag) },
        { title: "Consumers", numeric: true, cell: (row) => count(row.consumers) },
        {
          title: "Actions",
          control: true,
          cell: (row) => row.consumers === 0 && button("Forget", () => forget(row), "small"),
        },
      ],
      rows,
      { key: (row) => row.name },
    );
  const list = await shortList(page, "offsets", [...path, "offsets"], draw);
  return card(
    "Stored offsets",
    list || note("None. A consumer that gives ", code("x-stream-consumer-name"), " resumes where it left off."),
  );
}

/** Pages through a stream from any offset, and loads only when asked. @param {string} vhost @param {string[]} path */
export function streamPeekCard(vhost, path) {
  const content = h("div", {}, note("Peeking starts at the offset, or at the oldest message without one."));
  const start = h("input", {
    inputmode: "numeric",
    pattern: "\\d{1,15}",
    title: "Digits only",
    placeholder: "Offset",
    "aria-label": "Offset",
  });

  /** @param {StreamPeek} peek */
  const draw = ({ items, offset, first_offset: first, next_offset: next }) => {
    const end = offset + items.length;
    /** @param {string} label @param {number} to @param {boolean} disabled */
    const turner = (label, to, disabled) =>
      h("button", { type: "button", class: "small", disabled, onclick: () => load(Math.max(to, first)) }, label);
    return [
      items.length === 0 && empty("No messages from this offset on", `The next one will have offset ${count(next)}.`),
      items.map((message, index) => messageView(vhost, message, message.offset, index === 0)),
      h(
        "footer",
        { class: "pager" },
        h("span", {}, items.length > 0 && `Offsets ${count(offset)}–${count(end - 1)}`),
        turner("Previous", Math.min(offset, next) - PAGE_SIZE, offset <= first),
        turner("Next", end, end >= next),
        turner("Newest", next - PAGE_SIZE, next === first),
      ),
    ];
  };

  /** @param {number} offset */
  const load = async (offset) => {
    try {
      replace(content, draw(await get([...path, "peek"], { offset, count: PAGE_SIZE, truncate: BODY_BYTES_MAX })));
    } catch (error) {
      replace(content, h("p", { class: "problem", role: "alert" }, reasonOf(error)));
    }
  };

  const search = h("form", { class: "offset" }, start, h("button", { type: "submit", class: "small" }, "Peek"));
  search.addEventListener("submit", (event) => {
    event.preventDefault();
    void load(Number(start.value));
  });
  return card("Messages", content, search);
}
