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

/** Sets an element's text only if it differs, so that a selection in it lasts and a screen reader stays quiet. */
export function write(target, text) {
  if (target.textContent !== String(text)) target.textContent = text;
}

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
