// The page is built from nodes alone, so that no text is ever parsed as markup.

const COPIED_MS = 1500;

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

/** Hides the node when there is no text. A screen reader repeats an alert that is set again. */
export function showText(node, text) {
  if (node.textContent !== text) node.textContent = text;
  node.hidden = !text;
}

/** Show or hide the panel that a button controls. */
export function expand(button, open = button.ariaExpanded !== "true") {
  button.ariaExpanded = String(open);
  byId(button.getAttribute("aria-controls")).hidden = !open;
}

export function quietButton(label, onclick) {
  return element("button", { type: "button", className: "quiet", onclick }, label);
}

export function copyButton(node, getText = () => node.textContent) {
  const button = quietButton("Copy", async () => {
    // Over plain HTTP, beyond loopback, a page has no clipboard.
    if (!navigator.clipboard) return getSelection().selectAllChildren(node);
    await navigator.clipboard.writeText(getText());
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
  });
  return button;
}

/** A model's name, with its owner set small above the part that tells it from others. */
export function modelName(name) {
  const [, owner = "", rest] = name.match(/^(.*\/)?(.*)$/s);
  return element("span", { className: "model-name" }, element("small", {}, owner), rest);
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
