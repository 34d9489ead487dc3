// The pieces that the page is made of. All text goes in as text, never as markup.

/** @type {(selector: string) => HTMLElement} */
export const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

/** @type {(tag: string, classes: string, ...children: (Node | string)[]) => HTMLElement} */
export function element(tag, classes, ...children) {
  const made = document.createElement(tag);
  made.className = classes;
  made.append(...children);
  return made;
}

/**
 * Sets an element's text, unless the text is the same, so that a selection lasts.
 * @type {(target: Element, text: string) => void}
 */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** @typedef {{ node: HTMLElement }} View */

/**
 * Keeps one view for each item of a list. A view that stays is never moved, so it keeps the focus and stays open.
 * @template Item
 * @template {View & { show: (item: Item) => void }} ItemView
 */
export class List {
  /** @type {Map<string, ItemView>} */
  #views = new Map();

  /**
   * @param {HTMLElement} parent
   * @param {(item: Item) => string} keyOf
   * @param {(item: Item) => ItemView} make
   */
  constructor(parent, keyOf, make) {
    this.parent = parent;
    this.keyOf = keyOf;
    this.make = make;
  }

  /** @param {Item[]} items */
  show(items) {
    const former = this.#views;
    this.#views = new Map();
    for (const item of items) {
      const key = this.keyOf(item);
      const view = this.#views.get(key) ?? former.get(key) ?? this.make(item);
      former.delete(key);
      this.#views.set(key, view);
      view.show(item);
    }
    for (const { node } of former.values()) {
      // The keyboard goes on from the list, and not from the top of the page.
      if (node.contains(document.activeElement)) /** @type {HTMLElement} */ (node.closest("[tabindex]"))?.focus();
      node.remove();
    }
    [...this.#views.values()].forEach(({ node }, place) => {
      if (this.parent.children[place] !== node) this.parent.insertBefore(node, this.parent.children[place] ?? null);
    });
  }
}

/**
 * Makes a table's row. Each cell carries its column's heading, which a narrow screen shows beside it.
 * @type {(table: HTMLElement, cells: (Node | string)[]) => HTMLElement}
 */
export function row(table, cells) {
  const headings = table.querySelectorAll("th");
  return element("tr", "", ...cells.map((content, column) => {
    const cell = element("td", "", content);
    cell.dataset.heading = headings[column].textContent ?? "";
    return cell;
  }));
}

/**
 * Makes a list of a table's rows, whose cells are only text.
 * @template Item
 * @param {HTMLElement} table
 * @param {(item: Item) => string} keyOf
 * @param {(item: Item) => string[]} cellsOf
 */
export function textRows(table, keyOf, cellsOf) {
  return new List(/** @type {HTMLElement} */ (table.querySelector("tbody")), keyOf, (first) => {
    const node = row(table, cellsOf(first));
    /** @param {Item} item */
    const show = (item) => cellsOf(item).forEach((text, column) => setText(node.children[column], text));
    return { node, show };
  });
}

/**
 * Returns an error's message as a sentence.
 * @param {unknown} error
 */
export function words(error) {
  const text = error instanceof Error ? error.message : String(error);
  return text.replace(/^(?!afterwrite|root)[a-z]/, (first) => first.toUpperCase()).replace(/\.?$/, ".");
}

let toastTimer = 0;

/**
 * Makes a button run `act`, and shows the resulting message or error in a toast. An empty message is not shown.
 * @type {(button: HTMLElement, act: () => Promise<string>) => HTMLElement}
 */
export function onClick(button, act) {
  button.addEventListener("click", async () => {
    // A button that is really disabled would lose the focus.
    if (button.ariaDisabled === "true") return;
    button.ariaDisabled = "true";
    const toast = find("#toast");
    toast.textContent = await act().catch(words);
    button.ariaDisabled = "false";
    clearTimeout(toastTimer);
    toastTimer = setTimeout(() => { toast.textContent = ""; }, 8000);
  });
  return button;
}

/** @type {(number: number) => string} */
export const count = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;

/** @param {number} seconds */
export function duration(seconds) {
  /** @type {[number, string][]} */
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
  const [size, unit] = units.find(([size]) => seconds >= size) ?? [0.001, "ms"];
  return `${Number((seconds / size).toFixed(size < 1 ? 0 : 1))} ${unit}`;
}

/** @param {number} size */
export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return `${Number((size / 1024 ** power).toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/**
 * Spells a time in the browser's zone, in the one form that the page has.
 * @param {string | number} time As RFC 3339, or in milliseconds.
 */
export function localTime(time, hasMilliseconds = false) {
  const date = new Date(time);
  const shifted = new Date(date.getTime() - 60_000 * date.getTimezoneOffset());
  if (Number.isNaN(shifted.getTime())) return String(time);
  return shifted.toISOString().slice(0, hasMilliseconds ? -1 : -5).replace("T", " ");
}

/**
 * Spells a time, and says how long ago it was.
 * @param {string | number} time
 */
export function timeAndAge(time) {
  const seconds = Math.max(1, Math.round((Date.now() - new Date(time).getTime()) / 1000));
  return `${localTime(time)}, ${duration(seconds)} ago`;
}
