// Creates elements and patches the DOM in place. Strings are always text, never HTML.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

/** @type {(tag: string, attributes?: Attributes, ...children: Child[]) => HTMLElement} */
export const h = (tag, attributes = {}, ...children) => populate(document.createElement(tag), attributes, children);

/** @type {(tag: string, attributes?: Attributes, ...children: Child[]) => SVGElement} */
export const svg = (tag, attributes = {}, ...children) =>
  populate(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);

/**
 * @template {HTMLElement | SVGElement} T
 * @param {T} element
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
function populate(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value !== null && value !== undefined) setAttribute(element, name, String(value));
  }
  for (const node of toNodes(children)) element.appendChild(node);
  return element;
}

/** @type {(element: HTMLElement | SVGElement, name: string, value: string) => void} */
function setAttribute(element, name, value) {
  // The content security policy refuses the attribute, and allows the property.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

/** @type {(child: Child) => Node[]} */
function toNodes(child) {
  if (Array.isArray(child)) return child.flatMap(toNodes);
  if (!child) return [];
  return [typeof child === "string" ? new Text(child) : child];
}

/**
 * Patches the children of `parent` to match `children`. Existing nodes are reused, which preserves the focus, the
 * selection and scroll positions. Those with a `data-key` are matched by it, and the others by their order.
 * @type {(parent: Element, ...children: Child[]) => void}
 */
export function patch(parent, ...children) {
  const [current, desired] = [indexByKey([...parent.childNodes]), indexByKey(toNodes(children))];
  for (const [name, node] of current) if (!desired.has(name)) parent.removeChild(node);
  /** @type {Node | null} */
  let next = parent.firstChild;
  for (const [name, node] of desired) {
    const existing = current.get(name);
    if (existing) updateNode(existing, node);
    if (existing && existing === next) next = existing.nextSibling;
    else parent.insertBefore(existing ?? node, next);
  }
}

/** @param {Node[]} siblings */
function indexByKey(siblings) {
  /** @type {Map<string, number>} */
  const counts = new Map();
  return new Map(
    siblings.map((node) => {
      const kind = `${node.nodeName} ${node instanceof Element ? node.getAttribute("data-key") : ""}`;
      counts.set(kind, (counts.get(kind) ?? 0) + 1);
      return [`${kind} ${counts.get(kind)}`, node];
    }),
  );
}

/** @type {(node: Node, template: Node) => void} */
function updateNode(node, template) {
  if (node.isEqualNode(template)) return;
  if (!(node instanceof HTMLElement || node instanceof SVGElement) || !(template instanceof Element)) {
    node.nodeValue = template.nodeValue;
    return;
  }
  // The user controls whether a `details` is open.
  for (const name of node.getAttributeNames())
    if (name !== "open" && !template.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of template.attributes)
    if (node.getAttribute(name) !== value) setAttribute(node, name, value);
  patch(node, [...template.childNodes]);
}
