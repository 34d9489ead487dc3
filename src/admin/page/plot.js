// A number with a plot of its past.

import { element, setText } from "./view.js";

/** The seconds that a plot spans at least, and at most. */
export const MIN_SPAN = 60;
export const MAX_SPAN = 3600;
/** Past this many values, they are thinned out. */
const MAX_VALUES = 600;
const SVG = "http://www.w3.org/2000/svg";

export class Figure {
  /**
   * The values, each after its time in seconds.
   * @type {[number, number][]}
   */
  #values = [];
  /** @type {{ total: number, time: number } | undefined} */
  #last;
  #number = element("b", "", "–");
  #shapes = ["polygon", "polyline"].map((tag) => document.createElementNS(SVG, tag));

  /**
   * @param {string} label
   * @param {(value: number) => string} format
   * @param {number} [leastTop] The plot goes from zero to at least this, so that noise looks small. Without it, the
   *   plot spans just its values.
   */
  constructor(label, format, leastTop, classes = "") {
    const plot = document.createElementNS(SVG, "svg");
    plot.setAttribute("viewBox", "0 0 1 1");
    plot.setAttribute("preserveAspectRatio", "none");
    plot.setAttribute("aria-hidden", "true");
    plot.append(...this.#shapes);
    this.label = element("span", "", label);
    this.node = element("div", `figure ${classes}`, this.#number, this.label, plot);
    this.format = format;
    this.leastTop = leastTop;
  }

  /**
   * Replaces the past with samples. They end at the last of the times, and are zero before they begin.
   * @param {number[]} times
   * @param {number[]} samples
   */
  begin(times, samples) {
    this.#values = times.map((time, place) => [time, samples[place + samples.length - times.length] ?? 0]);
    this.#last = undefined;
  }

  /**
   * @param {number} value
   * @param {number} time In seconds.
   */
  add(value, time) {
    this.#values = [...this.#values.filter(([earlier]) => earlier > time - MAX_SPAN && earlier <= time), [time, value]];
    if (this.#values.length > MAX_VALUES) this.#thinOut();
    const values = this.#values.map(([, one]) => one);
    const bottom = this.leastTop === undefined ? Math.min(...values) : 0;
    const height = 1.1 * (Math.max(this.leastTop ?? -Infinity, ...values) - bottom) || 1;
    const span = Math.max(MIN_SPAN, time - this.#values[0][0]);
    const points = this.#values.map(([at, one]) => [1 - (time - at) / span, 1 - (one - bottom) / height]);
    this.#shapes[0].setAttribute("points", `${points[0][0]},1 ${points.join(" ")} 1,1`);
    this.#shapes[1].setAttribute("points", points.join(" "));
    setText(this.#number, this.format(value));
  }

  /** Replaces the values that share a short stretch of the plot with their mean. */
  #thinOut() {
    const [first, last] = [this.#values[0][0], this.#values[this.#values.length - 1][0]];
    const stretch = (last - first) / (MAX_VALUES / 2) || 1;
    /** @type {Map<number, [number, number][]>} */
    const stretches = new Map();
    for (const one of this.#values) {
      const number = Math.floor((one[0] - first) / stretch);
      stretches.set(number, [...(stretches.get(number) ?? []), one]);
    }
    this.#values = [...stretches.values()].map((all) => [all[all.length - 1][0], all.reduce((sum, [, value]) => sum + value, 0) / all.length]);
  }

  /**
   * Shows how fast a counter rises. When the counter has started anew, one value is skipped.
   * @param {number} total
   * @param {number} time In seconds.
   */
  addRate(total, time) {
    const last = this.#last;
    this.#last = { total, time };
    if (last && total >= last.total && time > last.time) this.add((total - last.total) / (time - last.time), time);
  }
}
