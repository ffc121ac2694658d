// Places a graph from left to right: exchanges by their depth, then all queues, then their consumers.
//
// The boxes form a forest, by the first edge that reaches each, and every subtree has a band of rows to itself.
// So most edges cross nothing. An edge bends beside its left box and runs level into its right one, under its label.

/** @import { Box, Edge, Graph } from "./graph.js" */
/** @import { Widths } from "./names.js" */

/** @typedef {[x: number, y: number]} Point */
/** @typedef {Box & { x: number, y: number, width: number, height: number }} PlacedBox */
/** @typedef {Edge & { path: string, reversed: boolean, start: Point, end: Point }} PlacedEdge It is drawn from the left. */

const BOX_HEIGHT = 48;
const CONSUMERS_HEIGHT = 28;
const BEND_WIDTH = 64;
const DELIVERY_WIDTH = 40;
const PORT_PITCH = 20;
const ROW_GAP = 14;
const MARGIN = 20;

/** The column of each box. An edge that would close a cycle is not counted. @param {Graph} graph */
function assignColumns({ boxes, edges }) {
  const exchanges = boxes.filter(({ kind }) => kind === "exchange").map(({ id }) => id);
  const sources = Map.groupBy(
    edges.filter(({ kind }) => kind !== "dead-letter"),
    ({ to }) => to,
  );
  /** @type {Map<string, number>} */
  const columns = new Map();
  /** @param {string} id @returns {number} */
  const depth = (id) => {
    if (!columns.has(id)) {
      columns.set(id, -1);
      columns.set(id, 1 + Math.max(-1, ...(sources.get(id) ?? []).map(({ from }) => depth(from))));
    }
    return columns.get(id) ?? 0;
  };
  const queues = 1 + Math.max(-1, ...exchanges.map(depth));
  for (const { id, kind } of boxes) if (kind !== "exchange") columns.set(id, kind === "queue" ? queues : queues + 1);
  // An exchange that no other feeds stands as close as it can to what it feeds.
  const targets = Map.groupBy(edges, ({ from }) => from);
  for (const id of exchanges.filter((candidate) => !sources.has(candidate) && targets.has(candidate))) {
    columns.set(id, Math.min(...(targets.get(id) ?? []).map(({ to }) => depth(to))) - 1);
  }
  return (/** @type {string} */ id) => columns.get(id) ?? 0;
}

/** @param {Graph} graph @param {Widths} widths @returns {{ boxes: PlacedBox[], edges: PlacedEdge[], width: number, height: number }} */
export function layOut(graph, widths) {
  const columnOf = assignColumns(graph);
  const spans = graph.edges.map((edge) => {
    const reversed = columnOf(edge.from) > columnOf(edge.to);
    return { edge, reversed, left: reversed ? edge.to : edge.from, right: reversed ? edge.from : edge.to };
  });
  const ports = Map.groupBy(spans, ({ right }) => right);

  const pitch = widths.exchange + BEND_WIDTH + widths.label;
  const boxes = new Map(
    graph.boxes.map((box) => {
      const isLast = box.kind === "consumers";
      const x =
        MARGIN + (isLast ? (columnOf(box.id) - 1) * pitch + widths.queue + DELIVERY_WIDTH : columnOf(box.id) * pitch);
      const height = isLast
        ? CONSUMERS_HEIGHT
        : Math.max(BOX_HEIGHT, (ports.get(box.id)?.length ?? 0) * PORT_PITCH + 8);
      return [box.id, { ...box, x, y: 0, width: widths[box.kind], height }];
    }),
  );
  const boxOf = (/** @type {string} */ id) => /** @type {PlacedBox} */ (boxes.get(id));
  const placed = [...boxes.values()];
  const children = Map.groupBy(
    spans.filter(({ reversed }) => !reversed),
    ({ left }) => left,
  );
  const height = assignRows(placed, ({ id }) => (children.get(id) ?? []).map(({ right }) => boxOf(right)));

  const edges = [...ports.values()].flatMap((arriving) =>
    arriving
      .toSorted((a, b) => middle(boxOf(a.left)) - middle(boxOf(b.left)))
      .map(({ edge, reversed, left, right }, index) => {
        const y = middle(boxOf(right)) + (index - (arriving.length - 1) / 2) * PORT_PITCH;
        // An edge that arrives at its left box keeps clear of those that leave there.
        /** @type {Point} */
        const start = [boxOf(left).x + boxOf(left).width, middle(boxOf(left)) - (reversed ? BOX_HEIGHT / 4 : 0)];
        /** @type {Point} */
        const end = [boxOf(right).x, y];
        return Object.assign({ path: trace(start, end, placed, widths.label), reversed, start, end }, edge);
      }),
  );
  return { boxes: placed, edges, height, width: MARGIN + Math.max(0, ...placed.map((box) => box.x + box.width)) };
}

/** @param {PlacedBox} box */
const middle = (box) => box.y + box.height / 2;

/** Sets each box's `y`, and returns the height of all. @param {PlacedBox[]} boxes @param {(box: PlacedBox) => PlacedBox[]} childrenOf */
function assignRows(boxes, childrenOf) {
  /** @type {Set<PlacedBox>} */
  const seen = new Set();
  /** @param {PlacedBox} box @param {number} top @returns {{ members: PlacedBox[], bottom: number }} */
  const place = (box, top) => {
    seen.add(box);
    const members = [];
    let next = top;
    for (const child of childrenOf(box).toSorted((a, b) => b.x - a.x || a.title.localeCompare(b.title))) {
      if (seen.has(child)) continue;
      const band = place(child, next);
      members.push(...band.members);
      next = band.bottom + ROW_GAP;
    }
    const below = Math.max(0, next - ROW_GAP - top);
    const height = Math.max(below, box.height);
    for (const member of members) member.y += (height - below) / 2;
    box.y = top + (height - box.height) / 2;
    return { members: [box, ...members], bottom: top + height };
  };

  // Exchanges that lead to the most come first, and those that lead nowhere last.
  const roots = boxes.toSorted((a, b) => a.x - b.x || childrenOf(b).length - childrenOf(a).length);
  let next = MARGIN;
  for (const root of roots) if (!seen.has(root)) next = place(root, next).bottom + ROW_GAP * 1.5;
  return next;
}

/** @param {number} fromX @param {number} fromY @param {number} toX @param {number} toY */
const bend = (fromX, fromY, toX, toY) => `C${(fromX + toX) / 2},${fromY} ${(fromX + toX) / 2},${toY} ${toX},${toY}`;

/** The path between two points, around any box in the way. @param {Point} start @param {Point} end @param {PlacedBox[]} boxes @param {number} labelWidth */
function trace([startX, startY], [endX, endY], boxes, labelWidth) {
  /** @param {number} y */
  const bendTo = (y) => `M${startX},${startY}${bend(startX, startY, Math.min(startX + BEND_WIDTH, endX), y)}`;
  const obstacle = boxes.find(
    (box) => box.x > startX && box.x < endX && Math.abs(middle(box) - endY) < box.height / 2 + 4,
  );
  if (!obstacle) return `${bendTo(endY)}H${endX}`;
  const lane = middle(obstacle) + (startY < middle(obstacle) ? -1 : 1) * (obstacle.height / 2 + ROW_GAP / 2);
  const lastX = endX - labelWidth - BEND_WIDTH;
  return `${bendTo(lane)}H${lastX}${bend(lastX, lane, lastX + BEND_WIDTH, endY)}H${endX}`;
}
