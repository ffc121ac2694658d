// Draws a laid-out graph: edges in SVG, under boxes that are ordinary buttons.

import { h, svg } from "../common/dom.js";
import { layOut } from "./layout.js";
import { shortened, widthsFor } from "./names.js";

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

/** @param {PlacedEdge} edge @param {number} width */
function label(edge, width) {
  const [x, y] = edge.end;
  const style = `left: ${x - width}px; top: ${y}px; width: ${width - 12}px`;
  return (
    edge.label &&
    h("div", { class: `edge-label ${classesOf(edge)}`, style }, h("span", { title: edge.label }, edge.label))
  );
}

/** @param {PlacedBox} box @param {string} name As it is shown. @param {string | undefined} selected @param {(id: string) => unknown} select */
function boxView({ id, kind, title, detail, rate, lit, stuck, missing, x, y, width, height }, name, selected, select) {
  const attributes = {
    class: `box ${kind}${lit ? " lit" : ""}${stuck ? " stuck" : ""}${missing ? " missing" : ""}`,
    style: `left: ${x}px; top: ${y}px; width: ${width}px; height: ${height}px`,
    "data-key": id,
  };
  if (kind === "consumers") return h("div", attributes, h("span", {}, title), h("span", {}, rate));
  const content = [
    h("span", { class: "unseen" }, `${kind} `),
    h("strong", {}, name),
    h("span", { class: "figures" }, h("span", {}, detail), h("span", {}, rate)),
  ];
  if (missing) return h("div", { ...attributes, title }, content);
  const onclick = () => select(id);
  return h(
    "button",
    { ...attributes, type: "button", title, "aria-pressed": String(id === selected), onclick },
    content,
  );
}

/** @param {Graph} graph @param {string | undefined} selected @param {(id: string) => unknown} select */
export function picture(graph, selected, select) {
  const titles = graph.boxes.map(({ title }) => title);
  const shorten = (/** @type {string} */ title) => shortened(title, titles);
  const widths = widthsFor(graph, shorten);
  const { boxes, edges, width, height } = layOut(graph, widths);
  const isTracing = boxes.some(({ lit }) => lit);
  const litLast = edges.toSorted((a, b) => Number(a.lit) - Number(b.lit));
  const room = (document.querySelector(".heading")?.clientWidth ?? width) - 4;
  const zoom = Math.max(ZOOM_MIN, Math.min(1, room / width));
  const canvas = h(
    "div",
    { class: isTracing ? "canvas tracing" : "canvas", style: `width: ${width}px; height: ${height}px; zoom: ${zoom}` },
    svg("svg", { width, height, "aria-hidden": "true" }, litLast.map(line)),
    edges.map((edge) => label(edge, widths.label)),
    boxes.map((box) => boxView(box, shorten(box.title), selected, select)),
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

/** Scrolls the map and the page to the chosen box. @param {Element} view */
export function revealChosen(view) {
  view.querySelector(".map [aria-pressed=true]")?.scrollIntoView({ block: "center", inline: "center" });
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
