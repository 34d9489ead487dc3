// Follows a path: its latest points with a plot for each number, or the steps of a trace.

import { NoAnswer, Refusal, lines, parseExactly } from "./api.js";
import { Figure } from "./plot.js";
import { find, localTime, row, setText, words } from "./view.js";

const MAX_CELL_LEN = 300;
const MAX_PLOTS = 6;
const RETRY_MS = 1000;
/** After so long without a row, the operator is told that the path may be wrong. */
const QUIET_MS = 5000;

/** @param {unknown} value */
const cell = (value) => (typeof value === "string" ? value : JSON.stringify(value)).slice(0, MAX_CELL_LEN);

/**
 * Returns a timestamp in milliseconds. A row does not state its unit, but each unit gives the present another length.
 * @param {string} timestamp
 */
function milliseconds(timestamp) {
  const digits = timestamp.replace("-", "").length;
  return Number(timestamp) / (digits > 17 ? 1e6 : digits > 14 ? 1e3 : 1);
}

/**
 * Says what is wrong with a path, if that can be seen here. Whatever passes is one token of a statement.
 * @param {string} path
 */
function mistakeIn(path) {
  const outsideQuotes = path.replace(/`[^`]*`/g, "x");
  if (!/^root(\.|$)/.test(path)) return "A path begins with root, as in root.plant.boiler.";
  if (outsideQuotes.includes("`")) return "The path has a backquote that is not closed.";
  if (/\.\.|\.$/.test(outsideQuotes)) return "The path has an empty node. Remove the dot, or put * or ** after it.";
  const odd = outsideQuotes.match(/[^\p{L}\p{N}_.*]/u);
  return odd ? `A node with the character "${odd[0]}" takes backquotes, as in root.plant.\`pump-2\`.` : "";
}

/** A form with a path, and a table of the newest lines of the request that it starts. */
class Follower {
  /** @type {AbortController | undefined} */
  #running;

  /**
   * @param {string} id The section's.
   * @param {object} kind
   * @param {string} kind.doing What the note calls it.
   * @param {number} kind.maxRows
   * @param {(path: string, signal: AbortSignal) => AsyncIterable<string[]>} kind.open
   * @param {(line: any) => HTMLElement | undefined} kind.rowOf Makes the row for a line, if it has one.
   * @param {() => void} [kind.clear]
   */
  constructor(id, kind) {
    this.kind = kind;
    this.input = /** @type {HTMLInputElement} */ (find(`#${id} input`));
    this.section = find(`#${id}`);
    this.note = find(`#${id} .note`);
    this.warnings = find(`#${id} .error`);
    this.table = find(`#${id} table`);
    this.body = find(`#${id} tbody`);
    this.stop = find(`#${id} [name=stop]`);
    find(`#${id} form`).addEventListener("submit", (event) => {
      event.preventDefault();
      this.#start(this.input.value.trim());
    });
    this.stop.addEventListener("click", () => {
      this.#end("Stopped.");
      this.input.focus();
    });
  }

  /** @param {string} message */
  #end(message) {
    this.#running?.abort();
    this.stop.hidden = true;
    setText(this.note, message);
  }

  /**
   * Follows a path in place of the one before, and goes on after afterwrite has been away.
   * @param {string} path
   */
  async #start(path) {
    const mistake = mistakeIn(path);
    this.#end(mistake);
    this.body.replaceChildren();
    this.warnings.replaceChildren();
    this.table.hidden = true;
    this.kind.clear?.();
    if (mistake) return;
    const { signal } = (this.#running = new AbortController());
    this.stop.hidden = false;
    while (!signal.aborted) {
      const error = await this.#follow(path, signal).then(() => new NoAnswer(), (error) => error);
      if (signal.aborted) return;
      if (!(error instanceof NoAnswer || (error instanceof Refusal && error.status === 503))) return this.#end(words(error));
      setText(this.note, `${words(error)} This goes on by itself once it can.`);
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }

  /**
   * Shows the lines of one request until it ends.
   * @param {string} path
   * @param {AbortSignal} signal
   */
  async #follow(path, signal) {
    const { doing, maxRows, open, rowOf } = this.kind;
    /** @type {Set<string>} */
    const warnings = new Set();
    let missed = 0;
    const hint = setTimeout(() => {
      if (!signal.aborted && this.table.hidden) setText(this.note, `${doing} ${path}. No point has come yet. Check the path's spelling and letter case, or try a shorter one.`);
    }, QUIET_MS);
    try {
      for await (const some of open(path, signal)) {
        if (signal.aborted) return;
        // Of many rows, only those that will be seen are parsed.
        const needed = some.filter((text, number) => number >= some.length - maxRows || !/^\{"(row|step)"/.test(text));
        for (const line of needed.map(parseExactly)) {
          if (line.error) throw new Error(line.error);
          if (line.warning) warnings.add(`${localTime(Date.now())}: ${words(line.warning)}`);
          missed += Number(line.missed ?? 0);
          const made = rowOf(line);
          if (made) this.body.prepend(made);
        }
        [...this.body.children].slice(maxRows).forEach((old) => old.remove());
        this.table.hidden = this.body.children.length === 0;
        setText(this.warnings, [...warnings].slice(-5).join("\n"));
        if (some.length) setText(this.note, `${doing} ${path}, newest first.${missed ? ` ${missed} points came too fast to show.` : ""}`);
      }
    } finally {
      clearTimeout(hint);
    }
  }

  /**
   * Offers the paths that the user may read, and hides the section if there are none.
   * @param {string[]} paths
   */
  offer(paths) {
    this.section.hidden = paths.length === 0;
    // A default replaces only a text that the user has not changed.
    this.input.defaultValue = paths[0] ?? "";
  }
}

/** @type {Map<string, Figure>} */
const plots = new Map();

/**
 * Adds a point to its series' plot, if its value is a number and the series is among the first.
 * @param {{ series: string, timestamp: string, value: unknown }} point
 */
function plot({ series, timestamp, value }) {
  if (typeof value !== "string" || !value.trim() || !Number.isFinite(Number(value))) return;
  let figure = plots.get(series);
  if (!figure && plots.size < MAX_PLOTS) {
    plots.set(series, (figure = new Figure(series, String)));
    find("#live .plots").append(figure.node);
  }
  figure?.add(Number(value), milliseconds(timestamp) / 1000);
}

const followers = [
  new Follower("live", {
    doing: "Watching",
    maxRows: 12,
    open: (path, signal) => lines("sql", { sql: `SELECT series, timestamp, value FROM ${path}` }, signal),
    rowOf({ row: point }) {
      if (!point) return;
      plot(point);
      const made = row(find("#live"), [localTime(milliseconds(point.timestamp), true), cell(point.series), cell(point.value)]);
      made.title = `The timestamp is ${point.timestamp}`;
      return made;
    },
    clear() {
      plots.clear();
      find("#live .plots").replaceChildren();
    },
  }),
  new Follower("trace", {
    doing: "Tracing",
    maxRows: 40,
    open: (path, signal) => lines("trace", { path }, signal),
    rowOf({ step }) {
      if (!step) return;
      const time = localTime(step.point_time ?? step.time, true);
      return row(find("#trace"), [time, cell(step.series ?? ""), step.step, [step.trigger, step.text].filter(Boolean).join(": ")]);
    },
  }),
];

/** @param {import("./status").Status} status */
export function showFollowers(status) {
  for (const follower of followers) follower.offer(status.readable_paths);
}
