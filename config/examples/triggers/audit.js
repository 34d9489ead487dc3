// Logs each change in a table.
//
// An entry's key is made of the change itself, so one that comes twice, or from each replica, is logged once.

let table = "";

/** @param {Attributes} attributes */
function onCreate(attributes) {
  table = attributes.getString("log", "shop.audit");
}

/** @param {Row} row */
function fireRow(row) {
  for (const { device, write_time, measurement, element, rows, op, value } of row.changes) {
    // A text column takes an array or an object as JSON.
    const part = [row.key, element ?? rows ?? ""];
    execute(`INSERT INTO ${table} (device, write_time, name, part, op, value) VALUES (?, ?, ?, ?, ?, ?)`,
      [device, write_time, measurement, part, op, value]);
  }
}
