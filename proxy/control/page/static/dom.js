// Views describe elements, and `patch` makes the document match while keeping the elements that it has.
// So focus, selections and open sections outlast an update. A string only ever becomes a text node.

const SVG = "http://www.w3.org/2000/svg";
const described = new WeakMap();

/** h("a.link.quiet", {key, href, onclick, style}, ...children). A child of false or null is left out. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const { key, ...rest } = attributes ?? {};
  const names = [...classes, rest.class].filter(Boolean).join(" ");
  return {
    tag,
    identity: `${selector} ${key ?? ""}`,
    attributes: { ...rest, class: names || null },
    children,
  };
}

export function patch(parent, children) {
  const focused = document.activeElement;
  patchChildren(parent, children);
  // Moving an element takes its focus away.
  if (focused?.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
}

function patchChildren(parent, children) {
  const spare = new Map();
  for (const node of parent.childNodes) {
    const identity = described.get(node)?.identity;
    if (!spare.get(identity)?.push(node)) spare.set(identity, [node]);
  }
  const nodes = [children]
    .flat(Infinity)
    .filter((child) => child !== null && child !== undefined && child !== false)
    .map((child) => update(spare.get(child.identity)?.shift(), child, parent));
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function update(node, wanted, parent) {
  if (typeof wanted !== "object") {
    node ??= document.createTextNode("");
    if (node.data !== String(wanted)) node.data = wanted;
    return node;
  }
  const isDrawing = wanted.tag === "svg" || parent.namespaceURI === SVG;
  node ??= isDrawing ? document.createElementNS(SVG, wanted.tag) : document.createElement(wanted.tag);
  const before = described.get(node)?.attributes ?? {};
  for (const name of Object.keys({ ...before, ...wanted.attributes })) {
    if (before[name] !== wanted.attributes[name]) setAttribute(node, name, wanted.attributes[name]);
  }
  described.set(node, wanted);
  patchChildren(node, wanted.children);
  return node;
}

function setAttribute(node, name, value) {
  if (name.startsWith("on")) node[name] = value;
  else if (name === "style") Object.assign(node.style, value);
  else if (value === null || value === undefined) node.removeAttribute(name);
  else node.setAttribute(name, value);
}
