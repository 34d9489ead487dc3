// Keeps a table of which rows hold which text, so that rows can be found by value.
//
// Each statement carries the write time of its cause, so a change that comes twice, or late, does no harm.
// The log has no old values, so `state` remembers what each row is listed under.

/** @typedef {{ time: number | bigint, value?: string }} Entry */

let table = "";

/** @param {Attributes} attributes */
function onCreate(attributes) {
  table = attributes.getString("index", "shop.by_value");
}

/** @param {Row} row */
function fireRow(row) {
  const parts = Object.values(row.key);
  const key = parts.length === 1 && typeof parts[0] !== "object" ? String(parts[0]) : row.device;
  /** @type {Map<string, Entry>} */
  const known = (state[key] ??= new Map());
  for (const change of row.changes) {
    const time = change.write_time ?? 0;
    if (change.op === "delete" && change.cql_type === undefined) {
      for (const column of new Set([...known.keys(), "*"])) list(key, known, column, { time });
    } else if (change.cql_type === "text") {
      list(key, known, change.measurement, { time, value: String(change.value ?? "") || undefined }, change.expires);
    }
  }
}

/**
 * @param {string} key
 * @param {Map<string, Entry>} known
 * @param {string} column
 * @param {Entry} entry
 * @param {number} [expires] In seconds since 1970.
 */
function list(key, known, column, entry, expires) {
  const former = known.get(column) ?? known.get("*");
  if (former && !wins(entry, former)) return;
  known.set(column, entry);
  if (former?.value !== undefined && former.value !== entry.value) {
    execute(`DELETE FROM ${table} USING TIMESTAMP ? WHERE value = ? AND name = ? AND key = ?`,
      [former.time, former.value, column, key]);
  }
  const ttl = expires === undefined ? 0 : expires - Math.floor(Date.now() / 1000);
  if (entry.value !== undefined && (expires === undefined || ttl > 0)) {
    execute(`INSERT INTO ${table} (value, name, key) VALUES (?, ?, ?) USING TIMESTAMP ? AND TTL ?`,
      [entry.value, column, key, entry.time, ttl]);
  }
}

/**
 * As in Cassandra: the later write, and at the same time a delete, or else the greater value.
 * @param {Entry} entry
 * @param {Entry} former
 */
function wins(entry, former) {
  if (entry.time !== former.time) return entry.time > former.time;
  return former.value !== undefined && (entry.value === undefined || entry.value > former.value);
}
