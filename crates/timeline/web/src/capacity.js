// One process's tensors at their own peak, by module, and what each change to the job would save.

import { BANDS, swatch } from "./bands.js";
import { total } from "./data.js";
import { button, byId, copyable, element, table } from "./dom.js";
import { count, placeName, size } from "./words.js";

/** A module with this share of the tensors is unfolded at first. */
const UNFOLDED_SHARE = 0.2;

/** @typedef {{path: string[], part: Part, bytes: number}} Placed */

/**
 * @param {number} bytes
 * @param {number} whole
 */
function measure(bytes, whole) {
  return element("span", { class: "figure share", style: `--share: ${bytes / whole}` }, size(bytes));
}

/**
 * @param {Part} part
 * @param {number} whole
 */
function partRow(part, whole) {
  const look = BANDS[part.role];
  const places = [part.library_location, part.location].flatMap((place) => place ?? []);
  return element(
    "div",
    { class: "part" },
    measure(part.bytes, whole),
    element(
      "span",
      {},
      swatch(look),
      part.name ?? look.label,
      part.operation && element("code", {}, part.operation),
      part.shape && element("code", {}, `${count(part.count)} × ${part.shape}`),
      ...places.map((place) => element("small", { title: place.source ?? place.file }, placeName(place))),
    ),
  );
}

/**
 * The rows for some parts whose modules agree up to `depth`, largest first.
 * @param {Placed[]} placed
 * @param {number} depth
 * @param {number} whole
 * @returns {HTMLElement[]}
 */
function moduleRows(placed, depth, whole) {
  /** @type {Map<string | Placed, Placed[]>} */
  const groups = new Map();
  for (const one of placed) {
    const key = one.path[depth] ?? one;
    groups.set(key, [...(groups.get(key) ?? []), one]);
  }
  const row = (/** @type {Placed[]} */ group) => {
    const { path, part } = group[0];
    if (path.length <= depth) return partRow(part, whole);
    // A module that has only one child is named together with it.
    let end = depth + 1;
    while (end < path.length && group.every((other) => other.path[end] === path[end])) end++;
    const name = element("code", {}, path.slice(0, end).join("."));
    const attributes = { ...(total(group) >= UNFOLDED_SHARE * whole && { open: "" }) };
    const summary = element("summary", {}, measure(total(group), whole), name);
    return element("details", attributes, summary, ...moduleRows(group, end, whole));
  };
  return [...groups.values()].sort((one, other) => total(other) - total(one)).map(row);
}

/** @param {Need} need */
function showRemedies({ remedies, already_on, needs_allocated_bytes, peak }) {
  const needed = needs_allocated_bytes ?? peak;
  const row = (/** @type {Remedy} */ { name, how, peak_allocated_bytes: after, changes_results }) =>
    element(
      "tr",
      {},
      element("td", {}, after === null ? "not known" : measure(after, needed)),
      element("td", { class: "figure" }, after !== null && size(Math.max(0, needed - after))),
      element(
        "td",
        {},
        element("b", {}, name),
        changes_results && element("small", { class: "tag warning" }, " may change the results"),
        copyable(how),
      ),
    );
  const notes = [
    needed > peak && `It was heading for about ${size(needed)}. That is a projection from the failure.`,
    already_on.length > 0 && `Already on: ${already_on.join(", ")}.`,
    remedies.length > 0
      ? "Each peak is predicted for that one change. Savings do not add up."
      : "No change that vramscope can predict would lower this peak.",
  ];
  byId("remedies").replaceChildren(
    element("h2", {}, "What would lower it"),
    element("p", { class: "hint" }, notes.filter(Boolean).join(" ")),
    remedies.length > 0 ? table(["New peak", "Saves", "Change"], remedies.map(row)) : "",
  );
}

/**
 * @param {string} device
 * @param {Need[]} needs those of the device's fullest processes
 * @param {Need} [shown]
 */
export function showCapacity(device, needs, shown = needs[0]) {
  byId("capacity-section").hidden = !shown;
  if (!shown) return;
  const title = `By module: the tensors of ${shown.name} on ${device} at their peak, ${size(shown.peak)}`;
  byId("capacity-title").textContent = title;
  const tab = (/** @type {Need} */ need, /** @type {number} */ index) => {
    const show = () => {
      showCapacity(device, needs, need);
      byId("needs").querySelectorAll("button")[index].focus();
    };
    return button({ "aria-pressed": `${need === shown}` }, show, need.name);
  };
  byId("needs").replaceChildren(...(needs.length > 1 ? needs.map(tab) : []));
  const place = (/** @type {Part} */ part) => ({
    path: part.module?.split(".") ?? ["(outside any module)"],
    part,
    bytes: part.bytes,
  });
  byId("modules").replaceChildren(...moduleRows(shown.peak_parts.map(place), 0, shown.peak));
  showRemedies(shown);
}
