// Makes room for long names on the map, and shortens the longest so that they can still be told apart.

/** @import { Graph } from "./graph.js" */

/** @typedef {Record<"exchange" | "queue" | "consumers" | "label", number>} Widths */

const LENGTH_MAX = 44;
const HEAD_LENGTH = 12;
/** How much is kept before the place where a name first differs from its nearest. */
const CONTEXT_LENGTH = 8;
const LABEL_WIDTH_MAX = 260;
/** That of one character of a label, whose font is monospaced. */
const LABEL_PITCH = 6.7;

/** @param {string[]} a @param {string[]} b */
function commonLength(a, b) {
  const differing = a.findIndex((letter, index) => letter !== b[index]);
  return differing < 0 ? a.length : differing;
}

/** @param {string} name @param {string[]} all */
export function shortened(name, all) {
  const letters = [...name];
  if (letters.length <= LENGTH_MAX) return name;
  const common = Math.max(
    0,
    ...all.filter((other) => other !== name).map((other) => commonLength(letters, [...other])),
  );
  const room = LENGTH_MAX - HEAD_LENGTH - 2;
  const last = letters.length - room;
  const start = common < HEAD_LENGTH ? last : Math.min(last, Math.max(HEAD_LENGTH, common - CONTEXT_LENGTH));
  const [head, rest] = [letters.slice(0, HEAD_LENGTH), letters.slice(start, start + room)];
  return [...head, start > HEAD_LENGTH ? "…" : "", ...rest, start < last ? "…" : ""].join("");
}

const ruler = new OffscreenCanvas(1, 1).getContext("2d");

/** @param {Graph} graph @param {(title: string) => string} shorten @returns {Widths} */
export function widthsFor({ boxes, edges }, shorten) {
  const { fontSize, fontFamily } = getComputedStyle(document.body);
  if (ruler) ruler.font = `600 ${fontSize} ${fontFamily}`;
  /** @param {string} kind @param {number} least @param {number} padding */
  const widest = (kind, least, padding) => {
    const texts = boxes.filter((box) => box.kind === kind).map(({ title }) => shorten(title));
    return Math.ceil(Math.max(least, ...texts.map((text) => (ruler?.measureText(text).width ?? 0) + padding)));
  };
  const label = Math.max(116, ...edges.map((edge) => Math.ceil(edge.label.length * LABEL_PITCH) + 26));
  return {
    exchange: widest("exchange", 150, 42),
    queue: widest("queue", 184, 34),
    consumers: 148,
    label: Math.min(label, LABEL_WIDTH_MAX),
  };
}
