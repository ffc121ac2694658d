// Builds and updates elements. Strings only ever become text nodes and attribute values, never markup.

/** @typedef {Node | string | number | false | null | undefined} Leaf */
/** @typedef {Leaf | Child[]} Child */
/** @typedef {Record<string, unknown>} Attributes */

/** Handlers and models are properties, which `patch` cannot read off an element. @type {WeakMap<Node, Attributes>} */
const properties = new WeakMap();

/** @param {Child} child @returns {(Node | string)[]} */
function flatten(child) {
  if (Array.isArray(child)) return child.flatMap(flatten);
  if (child === false || child === null || child === undefined || child === "") return [];
  return [child instanceof Node ? child : String(child)];
}

/** @template {HTMLElement | SVGElement} E @param {E} element @param {Attributes} attributes @param {Child} children */
function fill(element, attributes, children) {
  /** @type {Attributes} */
  const own = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on") || name === "model") own[name] = value;
    else if (value === false || value === null || value === undefined) continue;
    else setAttribute(element, name, value === true ? "" : String(value));
  }
  properties.set(element, own);
  // A call takes only so many arguments.
  for (const child of flatten(children)) element.append(child);
  return Object.assign(element, own);
}

/** @param {HTMLElement | SVGElement} element @param {string} name @param {string} value */
function setAttribute(element, name, value) {
  // The content security policy forbids the style attribute, but not the object model.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Attributes} [attributes] @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/** @param {string} tag @param {Attributes} [attributes] @param {Child[]} children @returns {SVGElement} */
export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** A custom element, which draws its own children from `model`. @param {string} tag @param {unknown} model */
export function custom(tag, model) {
  return fill(document.createElement(tag), { model }, []);
}

/** @param {Element} parent @param {Child[]} children */
export function replace(parent, ...children) {
  parent.replaceChildren(...flatten(children));
}

/** Whether the user has selected text in an element. @param {Element} element */
export function holdsSelection(element) {
  const selection = getSelection();
  return selection !== null && !selection.isCollapsed && selection.containsNode(element, true);
}

/**
 * Makes `parent` show `children`, keeping every node that it can, and with them focus and scroll positions.
 * A node with a `data-key` is matched by that, and any other by its position.
 * @param {Element} parent @param {Child[]} children
 */
export function patch(parent, ...children) {
  const focused = document.activeElement;
  const nodes = flatten(children).map((child) => (typeof child === "string" ? new Text(child) : child));
  patchChildren(parent, nodes);
  // Moving a row takes the focus from it.
  if (focused instanceof HTMLElement && focused !== document.activeElement) focused.focus({ preventScroll: true });
}

/** @param {Node} node */
const keyOf = (node) => (node instanceof Element ? node.getAttribute("data-key") : null);

/** @param {Node} parent @param {Node[]} wanted */
function patchChildren(parent, wanted) {
  const present = [...parent.childNodes];
  const keyed = new Map(present.map((node) => [keyOf(node), node]));
  const unkeyed = present.filter((node) => keyOf(node) === null).values();
  const nodes = wanted.map((fresh) => {
    if (fresh.parentNode === parent) return fresh;
    const key = keyOf(fresh);
    const old = key === null ? unkeyed.next().value : keyed.get(key);
    keyed.delete(key);
    return old?.nodeName === fresh.nodeName ? patchNode(old, fresh) : fresh;
  });
  const kept = new Set(nodes);
  for (const node of present) if (!kept.has(node)) node.remove();
  /** @type {Node | null} */
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** @param {Node} old @param {Node} fresh */
function patchNode(old, fresh) {
  if (old === fresh) return old;
  if (!(old instanceof HTMLElement || old instanceof SVGElement) || !(fresh instanceof Element)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return old;
  }
  // Whether a <details> is open is the user's choice.
  for (const name of old.getAttributeNames())
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  const own = properties.get(fresh) ?? {};
  for (const name of Object.keys(properties.get(old) ?? {})) if (!(name in own)) Object.assign(old, { [name]: null });
  properties.set(old, own);
  Object.assign(old, own);
  if (!("model" in own)) patchChildren(old, [...fresh.childNodes]);
  return old;
}
