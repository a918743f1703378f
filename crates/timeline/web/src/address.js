// The view as the fragment of the page's address, so that it can be sent to someone.

import { model } from "./data.js";
import { field } from "./dom.js";
import { flameZoom } from "./flame.js";

/** The controls whose values the address holds, by their names there. */
const CONTROLS = { search: "search", stack: "grouping", space: "spacing" };
/** Browsers limit how often an address may change. */
const SETTLING_MS = 150;
let pendingAddress = 0;

/**
 * @param {Device} device
 * @returns {Record<string, string>}
 */
function nameInAddress({ device, node, source }) {
  return { device, ...(node !== null && { node: `${node}` }), ...(source && { source }) };
}

/** @param {View} view */
export function writeAddress({ device, moment, zoom }) {
  const parts = new URLSearchParams({ ...nameInAddress(device), moment: `${moment}` });
  if (zoom) parts.set("zoom", zoom.map((seconds) => seconds.toFixed(7)).join("-"));
  for (const [name, id] of Object.entries(CONTROLS)) if (field(id).value) parts.set(name, field(id).value);
  if (field("libraries").checked) parts.set("libraries", "on");
  for (const key of flameZoom.keys) parts.append("frame", key);
  clearTimeout(pendingAddress);
  pendingAddress = setTimeout(() => history.replaceState(null, "", `#${parts}`), SETTLING_MS);
}

/**
 * Sets the controls as the address has them, and gives its view if it names a device of this page.
 * @returns {View | undefined}
 */
export function readAddress() {
  clearTimeout(pendingAddress);
  const parts = new URLSearchParams(location.hash.slice(1));
  const isNamed = (/** @type {Device} */ device) =>
    Object.entries(nameInAddress(device)).every(([name, value]) => parts.get(name) === value);
  const device = model.devices.find(isNamed);
  if (!device) return undefined;
  for (const [name, id] of Object.entries(CONTROLS)) {
    const before = field(id).value;
    field(id).value = parts.get(name) ?? "";
    // A select that is given a value it lacks shows nothing.
    if (id !== "search" && !field(id).value) field(id).value = before;
  }
  field("libraries").checked = parts.has("libraries");
  flameZoom.keys = parts.getAll("frame");
  const moment = Number.parseInt(parts.get("moment") ?? "", 10);
  const [from, to] = (parts.get("zoom") ?? "").split("-").map(Number.parseFloat);
  return { device, moment: moment >= 0 ? moment : undefined, zoom: from < to ? [from, to] : null };
}
