// The page is built from nodes alone, so that no text is ever parsed as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) node.append(child);
  return node;
}

/** Like replaceChildren, but what has not changed keeps its selection, focus and scrolling. */
export function updateChildren(parent, nodes) {
  nodes.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

/** Show or hide the panel that a button controls. */
export function expand(button, open = button.ariaExpanded !== "true") {
  button.ariaExpanded = String(open);
  byId(button.getAttribute("aria-controls")).hidden = !open;
}
