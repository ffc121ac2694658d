// Draws a laid-out graph: edges in SVG, under boxes that are ordinary buttons.

import { h, svg } from "../common/dom.js";
import { LABEL_WIDTH, layOut } from "./layout.js";

/** @import { Graph } from "./graph.js" */
/** @import { PlacedBox, PlacedEdge } from "./layout.js" */

/** The map shrinks to fit, as long as it can be read. After that it scrolls. */
const ZOOM_MIN = 0.75;

/** @param {PlacedEdge} edge */
const classesOf = ({ kind, lit }) => `${kind}${lit ? " lit" : ""}`;

/** @param {PlacedEdge} edge */
function line(edge) {
  const [x, y] = edge.reversed ? edge.start : edge.end;
  const tip = `M${x},${y}l${edge.reversed ? 7 : -7},-3.5v7z`;
  return svg(
    "g",
    { class: `edge ${classesOf(edge)}` },
    svg("path", { d: edge.path }),
    svg("path", { class: "tip", d: tip }),
  );
}

/** @param {PlacedEdge} edge */
function label(edge) {
  const [x, y] = edge.end;
  const style = `left: ${x - LABEL_WIDTH}px; top: ${y}px; width: ${LABEL_WIDTH - 12}px`;
  return (
    edge.label &&
    h("div", { class: `edge-label ${classesOf(edge)}`, style }, h("span", { title: edge.label }, edge.label))
  );
}

/** @param {PlacedBox} box @param {string | undefined} selected @param {(id: string) => unknown} select */
function boxView({ id, kind, title, detail, rate, lit, stuck, x, y, width, height }, selected, select) {
  const attributes = {
    class: `box ${kind}${lit ? " lit" : ""}${stuck ? " stuck" : ""}`,
    style: `left: ${x}px; top: ${y}px; width: ${width}px; height: ${height}px`,
    "data-key": id,
  };
  if (kind === "consumers") return h("div", attributes, h("span", {}, title), h("span", {}, rate));
  return h(
    "button",
    { ...attributes, type: "button", title, "aria-pressed": String(id === selected), onclick: () => select(id) },
    h("span", { class: "unseen" }, `${kind} `),
    h("strong", {}, title),
    h("span", { class: "figures" }, h("span", {}, detail), h("span", {}, rate)),
  );
}

/** @param {Graph} graph @param {string | undefined} selected @param {(id: string) => unknown} select */
export function picture(graph, selected, select) {
  const { boxes, edges, width, height } = layOut(graph);
  const isTracing = boxes.some(({ lit }) => lit);
  const litLast = edges.toSorted((a, b) => Number(a.lit) - Number(b.lit));
  const room = (document.querySelector(".heading")?.clientWidth ?? width) - 4;
  const zoom = Math.max(ZOOM_MIN, Math.min(1, room / width));
  const canvas = h(
    "div",
    { class: isTracing ? "canvas tracing" : "canvas", style: `width: ${width}px; height: ${height}px; zoom: ${zoom}` },
    svg("svg", { width, height, "aria-hidden": "true" }, litLast.map(line)),
    edges.map(label),
    boxes.map((box) => boxView(box, selected, select)),
  );
  return h("div", { class: "map", role: "group", "aria-label": "Map" }, canvas);
}

/** Scrolls a map that is larger than its frame to the end of the lit path, or else to the chosen box. @param {Element} view */
export function reveal(view) {
  const map = view.querySelector(".map");
  const box = [".queue.lit", ".stuck", "[aria-pressed=true]"].map((kind) => map?.querySelector(kind)).find(Boolean);
  if (!map || !box) return;
  const [frame, { top, bottom, left, right }] = [map.getBoundingClientRect(), box.getBoundingClientRect()];
  map.scrollBy({
    top: top < frame.top || bottom > frame.bottom ? (top + bottom - frame.top - frame.bottom) / 2 : 0,
    left: left < frame.left || right > frame.right ? right - frame.right + 16 : 0,
  });
}

export function legend() {
  const kinds = {
    exchange: "Exchange",
    queue: "Queue",
    binding: "Binding",
    alternate: "Alternate",
    "dead-letter": "Dead letters",
  };
  return h(
    "div",
    { class: "map-legend" },
    Object.entries(kinds).map(([kind, text]) => h("span", { class: kind }, text)),
  );
}
