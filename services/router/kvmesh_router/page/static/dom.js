// Writes to the page as text, and only what changed, so that a refresh keeps focus and selection.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (name) => byId(`${name}-template`).content.firstElementChild.cloneNode(true);

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Sets the descendants whose `data-text` is a key of `texts`. */
export function fill(root, texts) {
  for (const [name, text] of Object.entries(texts)) setText(root.querySelector(`[data-text="${name}"]`), text);
}

export function setShare(node, part, whole) {
  node.style.setProperty("--share", whole ? Math.min(1, part / whole) : 0);
}

export function setTokenBar(bar, { reused_tokens, prompt_tokens }) {
  setShare(bar.querySelector(".reused"), reused_tokens, prompt_tokens);
  setShare(bar.querySelector(".computed"), prompt_tokens - reused_tokens, prompt_tokens);
}

/**
 * Gives `list` one child from `template` for each entry of the Map `items`, and calls `update(child, item)`.
 * A child that is no longer wanted stays where it is while `keep(child)`.
 */
export function syncList(list, template, items, update, keep = () => false) {
  const children = new Map([...list.children].map((child) => [child.dataset.key, child]));
  for (const [key, child] of children) if (!items.has(key) && !keep(child)) child.remove();
  let previous = null;
  for (const [key, item] of items) {
    const child = children.get(key) ?? fromTemplate(template);
    // Moving a child would take its focus away.
    if (!child.isConnected) {
      child.dataset.key = key;
      list.insertBefore(child, previous ? previous.nextSibling : list.firstChild);
    }
    update(child, item);
    previous = child;
  }
}
