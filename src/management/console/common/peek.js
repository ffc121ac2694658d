// Pages through the messages that wait somewhere. It holds still while the user reads, and loads only when asked.

import { get, reasonOf } from "./api.js";
import { h, patch, replace } from "./dom.js";
import { pager } from "./list.js";
import { messageView } from "./message.js";
import { button, card, empty, note, segments } from "./parts.js";

/** @import { Peek } from "./types.js" */

export const PAGE_SIZE = 10;
export const BODY_BYTES_MAX = 50_000;

/** @param {string} vhost @param {string[]} path @param {Record<string, string>} states The first is shown first. */
export function peekCard(vhost, path, states) {
  let [state] = Object.keys(states);
  const choice = h("div");
  const content = h("div", {}, note("Peeking shows messages without taking them or changing their order."));

  /** @param {Peek} peek */
  const draw = ({ items, total, offset }) => [
    total === 0 && empty(`No ${state} messages`, "Publish one, or peek again later."),
    items.map((message, index) => messageView(vhost, message, offset + index + 1, index === 0)),
    items.length > 0 && pager(offset, items.length, total, (step) => load(offset + step * PAGE_SIZE)),
  ];

  /** @param {number} offset */
  const load = async (offset) => {
    try {
      replace(
        content,
        draw(await get([...path, "peek"], { state, offset, count: PAGE_SIZE, truncate: BODY_BYTES_MAX })),
      );
    } catch (error) {
      replace(content, h("p", { class: "problem", role: "alert" }, reasonOf(error)));
    }
  };

  const drawChoice = () =>
    patch(
      choice,
      segments("State", states, state, (chosen) => {
        state = chosen;
        drawChoice();
        return load(0);
      }),
    );

  if (Object.keys(states).length > 1) drawChoice();
  return card("Messages", content, [choice, button("Peek", () => load(0), "small")]);
}
