// The few ways in which this page changes its document. None of them parses a string as HTML.

export const byId = (id) => document.getElementById(id);

/** A copy of a template: its `root`, and each element that has a `data-slot`, under that name. */
export function stamp(template) {
  const root = byId(template).content.firstElementChild.cloneNode(true);
  const slots = [...root.querySelectorAll("[data-slot]")].map((element) => [element.dataset.slot, element]);
  return { root, ...Object.fromEntries(slots) };
}

export function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

/** Gives an element children like `nodes`. It changes only what differs, so that a selection in the rest lasts. */
export function morph(target, nodes) {
  nodes.forEach((node, position) => {
    const present = target.childNodes[position];
    if (!present) target.append(node);
    else if (present.nodeName !== node.nodeName) present.replaceWith(node);
    else if (node instanceof Text) replaceTail(present, node.data);
    else morph(present, [...node.childNodes]);
  });
  while (target.childNodes.length > nodes.length) target.lastChild.remove();
}

/** Sets a text node's data, from the first character that differs. */
function replaceTail(node, text) {
  const old = node.data;
  if (old === text) return;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}

export const write = (target, text) => morph(target, [new Text(text)]);

/** Whether the reader has selected any text in the element. */
export const hasSelection = (target) => !getSelection().isCollapsed && getSelection().containsNode(target, true);

/** Shows the text, or hides the element if there is none. */
export function notify(target, text) {
  write(target, text);
  target.hidden = !text;
}

/** Keeps one copy of a template under a parent for each key. A copy is reused for as long as its key is shown. */
export class KeyedList {
  #views = new Map();

  constructor(parent, template) {
    this.parent = parent;
    this.template = template;
  }

  /** `items` is a Map in the order to show, and `fill(view, item, key)` brings one copy up to date. */
  update(items, fill) {
    for (const [key, view] of this.#views) {
      if (!items.has(key)) {
        view.root.remove();
        this.#views.delete(key);
      }
    }
    [...items].forEach(([key, item], position) => {
      if (!this.#views.has(key)) this.#views.set(key, stamp(this.template));
      const view = this.#views.get(key);
      fill(view, item, key);
      const occupant = this.parent.children[position] ?? null;
      if (occupant !== view.root) this.parent.insertBefore(view.root, occupant);
    });
  }
}

export const count = (number) => number.toLocaleString("en");

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
