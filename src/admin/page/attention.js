// Shows what needs attention: the findings, the alerts that fire, and the gaps.

import { call } from "./api.js";
import { List, count, element, find, localTime, onClick, setText, textRows, timeAndAge } from "./view.js";

/** @typedef {import("./status").Finding} Finding */
/** @typedef {import("./status").Alert} Alert */
/** @typedef {import("./status").Gap} Gap */

const MAX_FINDINGS = 20;
/** The most healed gaps that are listed. */
const MAX_HEALED = 5;

let mayAcknowledge = false;

const findings = new List(find("#problems"), (/** @type {Finding} */ finding) => finding.key, ({ key }) => {
  const [text, time] = [element("span", ""), element("span", "note")];
  const button = onClick(element("button", "", "Acknowledge"), async () => (await call("acknowledge", { key })).message);
  const node = element("li", "", element("p", "", text, " ", time), button);
  /** @param {Finding} finding */
  const show = (finding) => {
    node.className = finding.level;
    button.hidden = !(finding.is_loss && mayAcknowledge);
    setText(text, finding.text);
    setText(time, finding.time ? timeAndAge(finding.time) : "");
  };
  return { node, show };
});

/** @param {Record<string, string>} texts */
const listed = (texts) => Object.entries(texts).map(([name, text]) => `${name}: ${text}`).join("\n");

const alerts = textRows(find("#alerts"), (/** @type {Alert} */ alert) => JSON.stringify([alert.trigger, alert.labels, alert.since]), (alert) => {
  const { alertname, ...labels } = alert.labels;
  return [alertname, timeAndAge(alert.since), listed(labels), listed(alert.annotations)];
});

const gaps = textRows(find("#gaps"), (/** @type {Gap} */ gap) => `${gap.source}/${gap.id}`, (gap) => {
  const further = gap.device_count > gap.devices.length ? ` and ${gap.device_count - gap.devices.length} more` : "";
  const forwarded = gap.state === "open" ? "" : `, ${count(gap.points)} points forwarded`;
  return [
    `${gap.source} (${gap.reason})`,
    timeAndAge(gap.found),
    gap.from && gap.to ? `${localTime(gap.from)} to ${localTime(gap.to)}` : "Not known",
    gap.devices.join(", ") + further,
    `${gap.state}${forwarded}${gap.problem ? `: ${gap.problem}` : ""}`,
  ];
});

/** @param {import("./status").Status} status */
export function showAttention(status) {
  mayAcknowledge = status.has_dead_letters_privilege;
  findings.show(status.findings.slice(0, MAX_FINDINGS));
  const further = status.findings.length - MAX_FINDINGS;
  setText(find("#problems + .note"), further > 0 ? `The command afterwrite status lists ${further} more.` : "");
  find("#attention").hidden = status.findings.length === 0;

  alerts.show(status.alerts);
  const unlisted = status.alerts_firing - status.alerts.length;
  setText(find("#alerts .note"), unlisted > 0 ? `${unlisted} more are firing. SHOW ALERTS lists those that you may read.` : "");
  find("#alerts").hidden = status.alerts.length === 0;

  const healed = status.gaps.filter((gap) => gap.state === "healed").slice(-MAX_HEALED);
  gaps.show([...status.gaps.filter((gap) => gap.state !== "healed"), ...healed.reverse()]);
  find("#gaps").hidden = status.gaps.length === 0;
}
