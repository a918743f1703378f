// Reads the page's data, and sums it in the ways that the views need.

import { BANDS, numberedLook } from "./bands.js";
import { byId } from "./dom.js";
import { count } from "./words.js";

const PROCESSES_STACKED = 9;

/** @type {Model} */
export const model = JSON.parse(byId("data").textContent ?? "");

/**
 * @param {Device} device
 * @returns {Promise<Chart>}
 */
export function unpack(device) {
  const packed = Uint8Array.from(atob(device.chart), (character) => character.charCodeAt(0));
  return new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

/**
 * @param {Chart} chart
 * @param {(track: Track) => boolean} wanted
 */
export function sum(chart, wanted) {
  const bytes = new Float64Array(chart.seconds.length);
  for (const { changes } of chart.tracks.filter(wanted)) {
    for (let at = 0, moment = 0; at < changes.length; at += 2) {
      moment += changes[at];
      bytes[moment] += changes[at + 1];
    }
  }
  for (let moment = 1; moment < bytes.length; moment++) bytes[moment] += bytes[moment - 1];
  return bytes;
}

/**
 * @param {Chart} chart
 * @returns {Layer[]}
 */
export function layersByRole(chart) {
  const layer = (/** @type {[string, Look]} */ [band, look]) => ({
    ...look,
    bytes: sum(chart, (track) => track.band === band),
  });
  return Object.entries(BANDS)
    .map(layer)
    .filter(({ bytes }) => bytes.some(Boolean));
}

/**
 * @param {Chart} chart
 * @param {Device} device
 * @returns {Layer[]}
 */
export function layersByProcess(chart, device) {
  const all = device.cells.toSorted((one, other) => other[1] - one[1]).map(([owner]) => owner);
  const isNeighbour = (/** @type {Track} */ { band }) => band === "other-processes";
  const ours = all.filter((owner) =>
    chart.tracks.some((track) => track.owner === owner && !isNeighbour(track)),
  );
  // In a pasted table every process is another's, and each is worth its layer.
  const isRecorded = ours.some((owner) => model.owners[owner].recorded);
  const owners = isRecorded ? ours : all;
  const isOwn = (/** @type {Track} */ track) => !isRecorded || !isNeighbour(track);
  const rest = new Set(owners.splice(PROCESSES_STACKED));
  const layers = owners
    .sort((one, other) => one - other)
    .map((owner, index) => ({
      ...numberedLook(model.owners[owner].name, index),
      bytes: sum(chart, (track) => track.owner === owner && isOwn(track)),
    }));
  const label = `${count(rest.size)} more`;
  const others = {
    ...BANDS.context,
    label,
    bytes: sum(chart, (track) => rest.has(track.owner) && isOwn(track)),
  };
  const neighbours = { ...BANDS["other-processes"], bytes: sum(chart, (track) => !isOwn(track)) };
  return [neighbours, ...layers, others].filter(({ bytes }) => bytes.some(Boolean));
}

/**
 * Outermost first.
 * @param {Track} track
 */
export function placesOf(track) {
  const places = [];
  for (let frame = track.origin[0]; frame !== null; frame = model.stacks.frames[frame][0]) {
    places.push(model.stacks.places[model.stacks.frames[frame][1]]);
  }
  return places.reverse();
}

/** @param {Track} track */
export function blamed(track) {
  return track.origin[1] === null ? null : model.stacks.places[track.origin[1]];
}

/** @param {Track} track */
function searchable(track) {
  const places = placesOf(track).map((at) => `${at.file}:${at.line} ${at.function ?? ""} ${at.source ?? ""}`);
  const names = [model.owners[track.owner].name, BANDS[track.band].label, track.name, track.holder];
  names.push(...track.modules);
  return [...names, ...places].join("\n").toLowerCase();
}

/**
 * What is held at a moment. With no query, everything matches.
 * @param {Chart} chart
 * @param {number} moment
 * @param {string} query
 * @returns {Holding[]}
 */
export function holdingsAt(chart, moment, query) {
  const wanted = query.trim().toLowerCase();
  return chart.tracks.flatMap((track) => {
    let bytes = 0;
    for (let at = 0, next = 0; at < track.changes.length; at += 2) {
      next += track.changes[at];
      if (next > moment) break;
      bytes += track.changes[at + 1];
    }
    return bytes > 0 ? [{ track, bytes, matches: !wanted || searchable(track).includes(wanted) }] : [];
  });
}

/** @param {{bytes: number}[]} parts */
export function total(parts) {
  return parts.reduce((bytes, part) => bytes + part.bytes, 0);
}

/**
 * The device to look at for a finding.
 * @param {number} index
 */
export function deviceOf(index) {
  const candidates = model.devices.filter(({ device }) => device === model.findings[index].device);
  const held = (/** @type {Device} */ { cells }) =>
    Math.max(
      0,
      ...cells.filter(([owner]) => model.owners[owner].findings.includes(index)).map((cell) => cell[1]),
    );
  return candidates.toSorted((one, other) => held(other) - held(one)).at(0);
}

/**
 * The moment of the failure that a finding describes: the last of its process's.
 * @param {Finding} finding
 * @param {Chart} chart
 */
export function failureOf({ figures, pids }, { failures }) {
  const inOrder = figures ? failures.toSorted((one, other) => one[0] - other[0]) : [];
  return (inOrder.findLast(([, , pid]) => pid === pids[0]) ?? inOrder.at(-1))?.[0];
}
