// Asks for the status once a second, or for a login.

import { Refusal, call, logIn } from "./api.js";
import { showAttention } from "./attention.js";
import { beginFlow, showFlow } from "./flow.js";
import { showLetters } from "./letters.js";
import { showFollowers } from "./live.js";
import { duration, find, setText, words } from "./view.js";

const INTERVAL_MS = 1000;

const login = /** @type {HTMLFormElement} */ (find("#login"));
const [user, secret] = ["user", "secret"].map((name) => /** @type {HTMLInputElement} */ (find(`#login [name=${name}]`)));
/** The uptime in the last status, or infinity while the page has shown none. */
let uptime = Infinity;
/** Whether a login has been entered, and its answer has yet to come. */
let isLoggingIn = false;

/**
 * Shows the overall verdict, in the page and in the tab's title.
 * @param {string} level
 * @param {string} text
 */
function judge(level, text) {
  find("#verdict").className = level;
  setText(find("#verdict"), text);
  document.title = level === "good" ? "afterwrite" : "⚠ afterwrite";
}

/** Loads the page anew, which is the one sure way to keep nothing of a user: no login, value, payload or query. */
function logOut() {
  document.body.replaceChildren();
  location.reload();
}

/** @param {import("./status").Status} status */
async function show(status) {
  // This is the first status, or the process has restarted.
  if (status.uptime_seconds < uptime) beginFlow(await call("history"));
  uptime = status.uptime_seconds;
  judge(status.verdict.level, status.verdict.text);
  const about = [status.user, `version ${status.version}`, `up ${duration(status.uptime_seconds)}`];
  setText(find("#about"), about.filter(Boolean).join(" · "));
  find("#logout").hidden = status.user === null;
  showAttention(status);
  showFlow(status);
  showFollowers(status);
  login.hidden = true;
  find("main").hidden = false;
  document.body.className = "";
  if (isLoggingIn) find("main").focus();
  isLoggingIn = false;
  await showLetters(status);
}

/** Shows the form for a login. After a wrong one, the name stays. */
function askForLogin() {
  judge(isLoggingIn ? "bad" : "idle", isLoggingIn ? "That login is wrong" : "Please log in");
  login.hidden = false;
  (isLoggingIn ? secret : user).focus();
  isLoggingIn = false;
}

/** Fetches and shows the status, and schedules the next refresh unless a login is needed. */
async function refresh() {
  try {
    await show(await call("status"));
  } catch (error) {
    // Each wrong password costs the server time, so it is not tried again.
    if (error instanceof Refusal && error.status === 401) return uptime === Infinity ? askForLogin() : logOut();
    document.body.className = "stale";
    judge("bad", words(error));
  }
  setTimeout(refresh, document.hidden ? 10 * INTERVAL_MS : INTERVAL_MS);
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  logIn(user.value, secret.value);
  secret.value = "";
  // While a login is being tried, the next refresh takes up this one.
  if (!isLoggingIn) refresh();
  isLoggingIn = true;
});
find("#logout").addEventListener("click", logOut);

refresh();
