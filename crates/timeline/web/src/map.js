// Processes by devices. In a healthy job it is a diagonal of one shade.

import { model } from "./data.js";
import { button, byId, element, table } from "./dom.js";
import { count, deviceName, size } from "./words.js";

/** With more rows than this, only a few of the unremarkable ones are shown at first. */
const ROWS_UNFOLDED = 16;
const USUAL_ROWS_KEPT = 8;
const ODD_ROWS_KEPT = 32;

/** @typedef {{owner: Owner, cells: Map<string, [Device, Cell]>}} MapRow */

/** @returns {MapRow[]} */
function mapRows() {
  const rows = model.owners.map((owner) => ({ owner, cells: new Map() }));
  for (const device of model.devices) {
    for (const cell of device.cells) rows[cell[0]].cells.set(device.device, [device, cell]);
  }
  const order = (/** @type {MapRow} */ { owner }) => owner.rank ?? (owner.recorded ? 2 ** 32 : 2 ** 33);
  return rows.filter((row) => row.cells.size > 0).sort((one, other) => order(one) - order(other));
}

/** @param {MapRow[]} rows */
function fold(rows) {
  const isOdd = (/** @type {MapRow} */ { owner }) => owner.differs || owner.findings.length > 0;
  const odd = rows
    .filter(isOdd)
    .sort((one, other) => Number(other.owner.differs) - Number(one.owner.differs));
  const usual = rows.filter((row) => !isOdd(row));
  const kept = new Set([...odd.slice(0, ODD_ROWS_KEPT), ...usual.slice(0, USUAL_ROWS_KEPT)]);
  return rows.filter((row) => kept.has(row));
}

/**
 * The largest cell, and the median of the ranks' largest.
 * @param {MapRow[]} rows
 */
function scaleOf(rows) {
  const largest = (/** @type {MapRow} */ { cells }) =>
    Math.max(...[...cells.values()].map(([, cell]) => cell[1]));
  const ranks = rows
    .filter(({ owner }) => owner.rank !== null)
    .map(largest)
    .sort((one, other) => one - other);
  return {
    most: rows.map(largest).reduce((most, bytes) => Math.max(most, bytes), 1),
    usual: ranks[(ranks.length - 1) >> 1] ?? Infinity,
  };
}

/**
 * @param {(view: View) => void} show
 * @param {boolean} whole
 */
export function showMap(show, whole = false) {
  const rows = mapRows();
  const shown = whole || rows.length <= ROWS_UNFOLDED ? rows : fold(rows);
  const number = (/** @type {string} */ device) => (device === "cpu" ? 2 ** 32 : Number(device.slice(4)));
  const columns = [...new Set(model.devices.map(({ device }) => device))].sort(
    (a, b) => number(a) - number(b),
  );
  const scale = scaleOf(rows);
  const row = (/** @type {MapRow} */ { owner, cells }) => {
    const boxes = columns.map((column) => {
      const found = cells.get(column);
      return element("td", {}, found && mapCell(owner, ...found, scale, show));
    });
    return element("tr", {}, mapHeading(owner), ...boxes);
  };
  const unfold = () => {
    showMap(show, true);
    byId("map").querySelector("button")?.focus();
  };
  byId("map").replaceChildren(table(["Process", ...columns.map(deviceName)], shown.map(row)));
  if (shown.length < rows.length) {
    byId("map").append(button({}, unfold, `Show ${count(rows.length - shown.length)} more`));
  }
  byId("ranks").textContent = model.ranks;
  byId("map-section").hidden = rows.length === 0;
}

/** @param {Owner} owner */
function mapHeading({ name, node, pid, differs, findings }) {
  const tags = findings.map((index) => model.findings[index]);
  return element(
    "th",
    { scope: "row", title: pid === null ? name : `pid ${pid}` },
    name,
    differs && element("span", { role: "img", "aria-label": "differs" }, " ▲"),
    node !== null && element("small", {}, ` node ${node}`),
    ...tags.slice(0, 2).map(({ kind, severity }) => element("small", { class: `tag ${severity}` }, kind)),
  );
}

/**
 * @param {Owner} owner
 * @param {Device} device
 * @param {Cell} cell
 * @param {{most: number, usual: number}} scale
 * @param {(view: View) => void} show
 */
function mapCell(owner, device, [index, bytes, tensors], { most, usual }, show) {
  const isStray =
    tensors === 0 && owner.findings.some((index) => model.findings[index].kind === "stray-context");
  const isHeavy = owner.differs && bytes > 1.1 * usual;
  const detail = tensors === null ? "" : `, of which tensors at most ${size(tensors)}`;
  const title = `${owner.name} on ${deviceName(device.device)}: ${size(bytes)}${detail}`;
  const attributes = {
    class: `cell${tensors === 0 ? " bare" : ""}${isStray ? " stray" : ""}${isHeavy ? " heavy" : ""}`,
    style: `--share: ${bytes / most}`,
    title,
    "aria-label": isStray ? `${title}, a stray context` : title,
  };
  return button(
    attributes,
    () => show({ device, owner: index }),
    isStray && "! ",
    isHeavy && "▲ ",
    size(bytes),
  );
}
