// Building elements, and updating the page in place. Texts only ever become text nodes.

const $ = id => document.getElementById(id);
const present = children => children.flat(Infinity).filter(child => child != null && child !== false && child !== "");

function h(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") element.onclick = value;
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

const note = (...children) => h("p", {class: "note"}, children);
const code = text => h("code", {}, text);

// Gives an element these children. Nodes that are there already stay, and with them the focus, the selected text
// and the scroll positions. Nodes are matched by `data-key`, or else by their tag and order.
function fill(id, ...children) {
  const focused = document.activeElement;
  patchChildren($(id), [...h("div", {}, children).childNodes]);
  if (focused !== document.activeElement && focused?.isConnected) focused.focus({preventScroll: true});  // its row moved
}

function patchChildren(parent, wanted) {
  const keyOf = node => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const unused = Map.groupBy([...parent.childNodes], keyOf);
  const nodes = wanted.map(node => {
    const old = unused.get(keyOf(node))?.shift();
    return old ? patch(old, node) : node;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patch(old, node) {
  if (node instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
    return old;
  }
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const {name, value} of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  old.onclick = node.onclick;
  patchChildren(old, [...node.childNodes]);
  return old;
}

// `options` are [value, text].
function fillChoice(id, options, chosen) {
  fill(id, options.map(([value, text]) => h("option", {value, "data-key": value}, text)));
  $(id).value = chosen;
}
