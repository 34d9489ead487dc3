// Lists the dead letters a page at a time, and resends or drops them.

import { call } from "./api.js";
import { List, element, find, localTime, onClick, row, setText, words } from "./view.js";

/** @typedef {import("./status").Letter} Letter */

const PAGE_LEN = 50;
const MAX_PAYLOAD_LEN = 20_000;

const section = find("#letters");
const [resendAll, dropAll, older, newer] = ["resend", "drop", "older", "newer"].map((name) => find(`#letters [name=${name}]`));
/**
 * For each page before the one that is shown, the id of its last letter.
 * @type {number[]}
 */
const pageEnds = [];
let lastId = 0;
let total = 0;

/**
 * Sends the chosen dead letters again, and returns a message about the outcome.
 * @param {object} chosen
 */
async function resend(chosen) {
  const { done, kept, reasons } = await call("dead-letters/resend", chosen);
  return `Sent again: ${done}.${kept ? ` Refused again: ${kept}. ${words(reasons[0].reason)}` : ""}`;
}

/**
 * Drops the chosen dead letters once the operator has agreed, and returns a message about the outcome.
 * @param {object} chosen
 * @param {string} what
 */
async function drop(chosen, what) {
  if (!confirm(`Drop ${what}? That cannot be undone.`)) return "";
  return `Dropped: ${(await call("dead-letters/drop", chosen)).done}.`;
}

/**
 * Makes a letter's table row. The payload is fetched whenever the row is opened.
 * @param {Letter} letter
 */
function letterRow({ id, time, source, trigger, sink }) {
  const [reason, payload] = [element("summary", ""), element("pre", "")];
  const details = /** @type {HTMLDetailsElement} */ (element("details", "", reason, payload));
  details.addEventListener("toggle", async () => {
    if (!details.open) return;
    const text = call(`dead-letters/${id}`).then((letter) => letter.payload ?? `base64: ${letter.payload_base64}`, words);
    payload.textContent = (await text).slice(0, MAX_PAYLOAD_LEN);
  });
  const actions = element("div", "bar",
    onClick(element("button", "", "Resend"), () => resend({ ids: [id] })),
    onClick(element("button", "", "Drop"), () => drop({ ids: [id] }, `the dead letter ${id}`)));
  const from = [source, trigger, sink].filter(Boolean).join(" → ");
  return {
    node: row(section, [String(id), localTime(time), from, details, actions]),
    show: (/** @type {Letter} */ letter) => setText(reason, letter.reason),
  };
}

const rows = new List(find("#letters tbody"), (/** @type {Letter} */ letter) => `${letter.id} ${letter.time}`, letterRow);

/**
 * Fetches and shows the present page. From a page that has become empty, it goes back to the one before.
 * @returns {Promise<void>}
 */
async function showPage() {
  const depth = pageEnds.length;
  /** @type {{ letters: Letter[], has_more: boolean }} */
  const page = total ? await call(`dead-letters?limit=${PAGE_LEN}&after=${pageEnds.at(-1) ?? 0}`) : { letters: [], has_more: false };
  // The operator has turned the page meanwhile.
  if (depth !== pageEnds.length) return;
  if (page.letters.length === 0 && pageEnds.pop() !== undefined) return showPage();
  rows.show(page.letters);
  lastId = page.letters.at(-1)?.id ?? 0;
  resendAll.hidden = dropAll.hidden = find("#letters table").hidden = page.letters.length === 0;
  const hasPages = page.has_more || depth > 0;
  older.hidden = newer.hidden = !hasPages;
  older.ariaDisabled = String(depth === 0);
  newer.ariaDisabled = String(!page.has_more);
  setText(find("#letters .note"), hasPages ? `Page ${depth + 1} of ${total} letters, oldest first.` : page.letters.length ? "" : "None.");
}

/** @param {unknown} error */
const showError = (error) => setText(find("#letters .note"), words(error));

/** @param {import("./status").Status} status */
export async function showLetters(status) {
  section.hidden = !status.has_dead_letters_privilege;
  total = status.dead_letters;
  if (!section.hidden) await showPage().catch(showError);
}

onClick(resendAll, () => resend({ all: true }));
onClick(dropAll, () => drop({ all: true }, `all ${total} dead letters`));
for (const button of [older, newer]) {
  button.addEventListener("click", () => {
    if (button.ariaDisabled === "true") return;
    button.ariaDisabled = "true";
    if (button === older) pageEnds.pop();
    else pageEnds.push(lastId);
    showPage().catch(showError);
  });
}
