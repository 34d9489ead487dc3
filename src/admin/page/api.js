// Calls the API. The login is kept in memory only.

/** How long afterwrite has to begin an answer. */
const TIMEOUT_MS = 10_000;

let authorization = "";

/** An error answer of the API, with its HTTP status. */
export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** The error for a request that got no answer, or whose answer broke off. A browser's own words for that help nobody. */
export class NoAnswer extends Error {
  constructor() {
    super("afterwrite does not answer. It may have stopped, or the network may be down.");
  }
}

/**
 * Sets the login that later requests carry.
 * @param {string} user Empty for a token.
 * @param {string} secret
 */
export function logIn(user, secret) {
  const bytes = new TextEncoder().encode(`${user}:${secret}`);
  // A header can hold only ASCII, so any other token is sent escaped, and refused like any wrong one.
  const token = secret.trim().replace(/[^ -~]/g, "?");
  authorization = user ? `Basic ${btoa(String.fromCharCode(...bytes))}` : `Bearer ${token}`;
}

/**
 * Sends a request, as a POST if it has a body. Throws a `Refusal` for an error answer.
 * @param {string} route
 * @param {object} [body]
 * @param {AbortSignal} [signal]
 */
async function request(route, body, signal) {
  const response = await fetch(`api/v1/${route}`, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(authorization && { Authorization: authorization }) },
    body: body && JSON.stringify(body),
    // Without this, the browser would show a login box of its own, which takes no token.
    credentials: "omit",
    signal,
  }).catch(noAnswer);
  if (response.ok) return response;
  // An answer that is not JSON comes from a proxy, which cannot reach afterwrite.
  throw new Refusal(response.status, (await response.json().catch(noAnswer)).error);
}

/** @returns {never} */
function noAnswer() {
  throw new NoAnswer();
}

/**
 * Sends a request, and returns the JSON of its answer. Only a POST may take its time.
 * @param {string} route
 * @param {object} [body]
 * @returns {Promise<any>}
 */
export async function call(route, body) {
  const patience = new AbortController();
  if (!body) setTimeout(() => patience.abort(), TIMEOUT_MS);
  return (await request(route, body, patience.signal)).json().catch(noAnswer);
}

/**
 * Gives the lines of a query or a trace as they come, many at a time.
 * @param {string} route
 * @param {object} body
 * @param {AbortSignal} signal
 */
export async function* lines(route, body, signal) {
  const response = await request(route, body, signal);
  const reader = /** @type {ReadableStream} */ (response.body).pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(noAnswer);
  for (let unread = "", chunk = await read(); !chunk.done; chunk = await read()) {
    const whole = (unread + chunk.value).split("\n");
    unread = whole.pop() ?? "";
    yield whole.filter((line) => line.trim());
  }
}

/**
 * Parses JSON with each number as a string, so that no digits are lost.
 * @param {string} json
 */
export function parseExactly(json) {
  return JSON.parse(json.replace(/"(?:[^"\\]|\\.)*"|-?\d[\d.eE+-]*/g, (token) => token[0] === '"' ? token : `"${token}"`));
}
