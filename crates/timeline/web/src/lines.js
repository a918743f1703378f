// The chosen moment as a table: bytes by line and role, largest first.

import { BANDS, swatch } from "./bands.js";
import { blamed, model, total } from "./data.js";
import { button, byId, element, table } from "./dom.js";
import { count, placeName, size, sizeLike } from "./words.js";

const LINES_AT_FIRST = 12;

/** @param {Holding[]} holdings */
function byLine(holdings) {
  /** @type {Map<string, Holding[]>} */
  const lines = new Map();
  for (const holding of holdings.toSorted((one, other) => other.bytes - one.bytes)) {
    const { origin, band, name } = holding.track;
    const key = `${origin[1]} ${band} ${name}`;
    const line = lines.get(key) ?? [];
    line.push(holding);
    lines.set(key, line);
  }
  return [...lines.values()].sort((one, other) => total(other) - total(one));
}

/**
 * A line is run from many stacks, and each has its own holder.
 * @param {Holding[]} line
 */
function holderOfMost(line) {
  /** @type {Map<string | null, number>} */
  const held = new Map();
  for (const { track, bytes } of line) held.set(track.holder, (held.get(track.holder) ?? 0) + bytes);
  const [holder, bytes] = [...held].reduce((most, next) => (next[1] > most[1] ? next : most));
  if (!holder) return [];
  const part = bytes < 0.95 * total(line) ? element("small", {}, ` (${size(bytes)} of it)`) : null;
  return [element("code", {}, holder), part];
}

/**
 * @param {Holding[]} line
 * @param {number} used
 * @param {number} largest the size of the first row
 */
function lineRow(line, used, largest) {
  const { track } = line[0];
  const place = blamed(track);
  const owners = new Set(line.map((holding) => holding.track.owner));
  const share = total(line) / used;
  const cell = (/** @type {string} */ style, /** @type {(Node | string | null)[]} */ ...content) =>
    element("td", { class: style }, ...content);
  return element(
    "tr",
    {},
    cell("figure", sizeLike(total(line), largest)),
    element("td", { class: "figure share", style: `--share: ${share}` }, `${(100 * share).toFixed(1)}%`),
    cell("short", swatch(BANDS[track.band]), BANDS[track.band].label),
    cell("short", owners.size > 1 ? `${count(owners.size)} processes` : model.owners[track.owner].name),
    cell("short", place ? element("span", { title: place.file }, placeName(place)) : track.name),
    cell("source", place && element("code", {}, place.source ?? place.function)),
    cell("holder", ...holderOfMost(line)),
  );
}

/**
 * @param {Holding[]} holdings
 * @param {number} most
 */
export function showLines(holdings, most = LINES_AT_FIRST) {
  const lines = byLine(holdings.filter((holding) => holding.matches));
  const used = total(holdings);
  const header = ["Size", "Share", "What", "Who", "Line", "Source", "Held by, in a census"];
  const rows = lines.slice(0, most).map((line) => lineRow(line, used, total(lines[0])));
  byId("lines").replaceChildren(table(header, rows));
  if (lines.length > most) {
    const rest = `Show ${count(lines.length - most)} more, with ${size(total(lines.slice(most).flat()))}`;
    byId("lines").append(button({}, () => showLines(holdings, Infinity), rest));
  }
}
