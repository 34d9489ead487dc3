// Shows the totals, and a card for each source, trigger and sink.

import { call } from "./api.js";
import { Figure, MAX_SPAN, MIN_SPAN } from "./plot.js";
import { List, bytes, count, duration, element, find, onClick, setText, timeAndAge } from "./view.js";

/** @typedef {import("./status").Part} Part */
/** @typedef {import("./status").Kind} Kind */

/** Past this many parts of one kind, only the parts that need attention get a card. */
const MAX_CARDS = 100;
/** A part whose lag is longer than this is shown as lagging. The verdict goes by the same limits. */
const LAGGING_SECONDS = 60;
const UNANSWERED_SECONDS = 5;
/** @type {Kind[]} */
const KINDS = ["sources", "triggers", "sinks"];

/**
 * The samples that plots begin with.
 * @type {import("./status").History}
 */
let history = { uptime_seconds: [], backlog_bytes: [], sources: {}, triggers: {}, sinks: {} };
/** The uptime in the latest status, which is the time of the plots. */
let uptime = 0;

/**
 * Returns the state to show for a part, and the CSS class that colours it.
 * @param {Part} part
 */
function health({ state, lag_seconds, unanswered_seconds }) {
  if (state === "stopped" || state === "removed") return { level: "warn", state };
  if (state !== "up" && state !== "started") return { level: "bad", state };
  if (unanswered_seconds > UNANSWERED_SECONDS) return { level: "bad", state: "not answering" };
  return (lag_seconds ?? 0) > LAGGING_SECONDS ? { level: "warn", state: "lagging" } : { level: "good", state };
}

/** @param {import("./status").DataWarning} warning */
function describeWarning({ message, advice, count, example, age_seconds }) {
  const instance = example ? `, as in ${example}` : "";
  return `Warning: ${message} (${count} so far${instance}; the last ${duration(Math.max(1, Math.round(age_seconds)))} ago). To fix it, ${advice}.`;
}

/** @param {Part["error"]} error */
function describeError(error) {
  return error ? `${error.has_passed ? "An error that has passed" : "Error"} (${timeAndAge(error.time)}): ${error.cause}` : "";
}

/** @param {Part["backfill"]} backfill */
function describeBackfill(backfill) {
  if (!backfill) return "";
  const failed = backfill.failed ? `, and has failed on ${count(backfill.failed)}` : "";
  const waits = backfill.last_error ? ` It waits: ${backfill.last_error}` : "";
  return `A backfill has read ${Math.floor(100 * backfill.done)}% and sent ${count(backfill.points)} points${failed}.${waits}`;
}

/** The card of one source, trigger or sink. */
class Card {
  #state = element("span", "state");
  #summary = element("p", "detail");
  #skipped = element("p", "note skipped");
  #backfill = element("p", "note backfill");
  #error = element("p", "error");
  #warnings = element("p", "error warn");
  #rate = new Figure("points/s", count, 1);
  #lag = new Figure("lag", duration, 1, "lag");
  #button = onClick(element("button", ""), () => this.#switch());
  #verb = "";

  /**
   * @param {string} name
   * @param {import("./status").Samples} [samples]
   */
  constructor(name, samples) {
    this.name = name;
    this.#rate.begin(history.uptime_seconds, samples?.rates ?? []);
    this.#lag.begin(history.uptime_seconds, samples?.lags ?? []);
    const heading = element("div", "bar", element("h3", "", name), this.#button, this.#state);
    const figures = element("div", "figures", this.#rate.node, this.#lag.node);
    this.node = element("article", "card", heading, this.#summary, figures, this.#skipped, this.#backfill, this.#error, this.#warnings);
  }

  /** Stops or starts the trigger. */
  async #switch() {
    const verb = this.#verb;
    const question = `Stop the trigger ${this.name}? The points that come while it is stopped are passed over, and are not sent later.`;
    if (verb === "Stop" && !confirm(question)) return "";
    const { message, warnings } = await call("sql", { sql: `${verb} TRIGGER \`${this.name.replaceAll("`", "``")}\`` });
    return [message, ...warnings].join(" ");
  }

  /** @param {Part} part */
  show(part) {
    const { level, state } = health(part);
    this.#verb = part.state === "started" ? "Stop" : "Start";
    this.#button.hidden = !part.can_switch;
    this.#button.ariaLabel = `${this.#verb} ${part.name}`;
    this.#lag.node.hidden = part.lag_seconds === null;
    this.#state.className = `state ${level}`;
    this.#error.className = `error ${part.error?.has_passed ? "idle" : "bad"}`;
    const skipped = Object.entries(part.skipped).map(([reason, number]) => `${count(number)} (${reason})`);
    setText(this.#button, this.#verb);
    setText(this.#state, state);
    setText(this.#summary, part.summary);
    setText(this.#skipped, skipped.length ? `Skipped: ${skipped.join(", ")}` : "");
    setText(this.#backfill, describeBackfill(part.backfill));
    setText(this.#error, describeError(part.error));
    setText(this.#warnings, part.warnings.map(describeWarning).join(" "));
    this.#rate.addRate(part.points, uptime);
    this.#lag.add(part.lag_seconds ?? 0, uptime);
  }
}

const cards = KINDS.map((kind) => {
  /** @param {Part} part */
  const make = ({ name }) => new Card(name, Object.hasOwn(history[kind], name) ? history[kind][name] : undefined);
  return new List(find(`#${kind}`), (/** @type {Part} */ part) => part.name, make);
});
const totals = {
  Read: new Figure("points/s", count, 1),
  Delivered: new Figure("points/s", count, 1),
  Lag: new Figure("at worst", duration, 1, "lag"),
  Backlog: new Figure("", bytes, 1 << 20, "lag"),
};
find("#totals").append(...Object.entries(totals).map(([title, { node }]) => element("div", "card", element("h2", "", title), node)));

/**
 * Has all plots begin anew with the last hour.
 * @param {import("./status").History} lastHour
 */
export function beginFlow(lastHour) {
  history = lastHour;
  const times = history.uptime_seconds;
  /** @type {(all: number[][], join: (a: number, b: number) => number) => number[]} */
  const joined = (all, join) => times.map((_, place) => all.map((one) => one[place + one.length - times.length] ?? 0).reduce((a, b) => join(a, b), 0));
  /** @param {Kind} kind */
  const rates = (kind) => joined(Object.values(history[kind]).map((one) => one.rates), (a, b) => a + b);
  totals.Read.begin(times, rates("sources"));
  totals.Delivered.begin(times, rates("sinks"));
  totals.Lag.begin(times, joined([history.triggers, history.sinks].flatMap(Object.values).map((one) => one.lags), Math.max));
  totals.Backlog.begin(times, history.backlog_bytes);
  for (const list of cards) list.show([]);
}

/**
 * Updates the totals and all cards.
 * @param {import("./status").Status} status
 */
export function showFlow(status) {
  uptime = status.uptime_seconds;
  KINDS.forEach((kind, place) => {
    const parts = status[kind];
    const shown = parts.filter((part, number) => number < MAX_CARDS || health(part).level !== "good" || part.warnings.length > 0).slice(0, 2 * MAX_CARDS);
    cards[place].show(shown);
    const hidden = kind === "triggers" ? status.hidden_triggers : 0;
    const notes = [
      shown.length < parts.length ? `${parts.length - shown.length} more are not shown.` : "",
      hidden ? `${hidden} ${hidden === 1 ? "trigger is" : "triggers are"} hidden, since your privileges do not cover ${hidden === 1 ? "it" : "them"}.` : "",
      parts.length + hidden === 0 ? `There are no ${kind}.` : "",
    ];
    setText(find(`#${kind} + .note`), notes.join(" ").trim());
  });
  /** @param {Part[]} parts */
  const sum = (parts) => parts.reduce((sum, part) => sum + part.points, 0);
  totals.Read.addRate(sum(status.sources), uptime);
  totals.Delivered.addRate(sum(status.sinks), uptime);
  totals.Lag.add([...status.triggers, ...status.sinks].reduce((worst, part) => Math.max(worst, part.lag_seconds ?? 0), 0), uptime);
  totals.Backlog.add(status.backlog_bytes, uptime);
  setText(totals.Backlog.label, `of ${bytes(status.journal_max_bytes)}`);
  const span = 60 * Math.round(Math.min(MAX_SPAN, Math.max(MIN_SPAN, uptime)) / 60);
  setText(find("#span"), `The plots show the last ${duration(span)}. Times are in your own zone.`);
}
