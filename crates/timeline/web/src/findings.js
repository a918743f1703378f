// The verdict: the job in a line, then a card for each finding.

import { deviceOf, model } from "./data.js";
import { button, byId, copyable, element, prose, table } from "./dom.js";
import { count, deviceName, duration } from "./words.js";

export function showHeader() {
  const { job, nodes, tally, fits, findings } = model;
  document.title = `vramscope: ${tally}`;
  byId("tally").textContent = tally;
  const worst = findings.find(({ accepted }) => !accepted)?.severity;
  byId("tally").className = fits === false ? "error" : (worst ?? (job?.exit_status ? "warning" : "note"));
  if (!job) return;
  const ending =
    job.signal ?? (job.exit_status === null ? "no end recorded" : `exit status ${job.exit_status}`);
  const facts =
    fits === null
      ? [nodes.length > 0 && `${count(nodes.length)} nodes`, duration(job.seconds, 0.1), ending]
      : ["simulated by vramscope fit"];
  const command = job.command.join(" ");
  byId("job").append(
    element("code", { title: command }, command),
    element("span", {}, facts.filter(Boolean).join(" · ")),
  );
}

/** @param {(view: View, query: string, finding: Finding) => void} show */
export function showFindings(show) {
  const cards = model.findings.map((finding, index) => findingCard(finding, index, show));
  const notices = model.notices.map((notice) => element("p", { class: "panel notice" }, notice));
  byId("findings").append(...cards, ...notices);
  byId("findings").hidden = cards.length + notices.length === 0;
}

/**
 * @param {Finding} finding
 * @param {number} index
 * @param {(view: View, query: string, finding: Finding) => void} show
 */
function findingCard(finding, index, show) {
  const { severity, kind, accepted, locations, holder } = finding;
  const device = deviceOf(index);
  // At a failure, the table must show all that the card does.
  const query = holder && !finding.figures && locations[0] ? `${locations[0].file}:${locations[0].line}` : "";
  const row = (/** @type {string[]} */ cells) =>
    element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
  const labelled = (/** @type {string} */ label, /** @type {Node | string} */ text) =>
    element("p", { class: "labelled" }, element("b", {}, label), element("span", {}, text));
  return element(
    "article",
    { class: `panel finding ${severity}` },
    element(
      "div",
      { class: "bar" },
      element("span", { class: "tag" }, `${severity}[${kind}]${accepted ? " (accepted)" : ""}`),
      element("span", { class: "spacer" }),
      device && button({}, () => show({ device }, query, finding), `Show on ${deviceName(device.device)}`),
    ),
    element("h2", {}, finding.summary),
    finding.table &&
      element("div", { class: "scroll" }, table(finding.table.header, finding.table.rows.map(row))),
    locations.length > 0 && element("div", { class: "excerpt" }, ...locations.flatMap(excerpt)),
    holder && labelled("Held by", element("code", {}, holder)),
    ...finding.details.map((detail) => element("p", { class: "detail" }, prose(detail))),
    finding.fix && labelled("Fix", cure(finding)),
    finding.applicability && element("p", { class: "detail" }, ...editing(finding.applicability)),
  );
}

/**
 * The fix in words, with its code to copy: the edited lines, or else what the sentence quotes.
 * @param {Finding} finding
 */
export function cure({ fix, code }) {
  if (code.length === 0) return prose(fix ?? "", copyable);
  return element("span", {}, prose(fix ?? ""), element("span", { class: "edit" }, copyable(code.join("\n"))));
}

/** @param {"safe" | "unsafe"} applicability */
function editing(applicability) {
  return applicability === "safe"
    ? [element("code", {}, "vramscope fix"), " makes this edit"]
    : [element("code", {}, "vramscope fix --unsafe"), " makes an edit, which may change the results"];
}

/**
 * @param {Finding["locations"][0]} location
 * @param {number} index
 * @param {Finding["locations"]} all
 */
function excerpt({ file, line, source, label }, index, all) {
  const heading = all[index - 1]?.file === file ? [] : [element("div", { class: "file" }, file)];
  const code = element("span", {}, source && element("code", {}, source), label && element("em", {}, label));
  return [...heading, element("span", { class: "number" }, `${line}`), code];
}
