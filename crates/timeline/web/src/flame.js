// Live bytes by process and stack, callers above callees. Each frame is a button, so keys work too.

import { BANDS } from "./bands.js";
import { blamed, model, placesOf } from "./data.js";
import { button, byId, element, field } from "./dom.js";
import { placeName, size } from "./words.js";

const ROW_HEIGHT = 22;
/** As a share of the width. */
const NARROWEST = 0.002;

/** A library's functions that only pass a call on. */
const WRAPPER =
  /^(_(wrapped_)?call_impl|__call__|_?inner|_?fn|_*wrap(ped|per)\w*|\w+_wrapper|decorate_\w+|new_func|<lambda>)$/;
/** The keys that lead to the frame that is zoomed into, which outlast a new theme, search or moment. */
export const flameZoom = { keys: /** @type {string[]} */ ([]), onChange: () => {} };

class Frame {
  bytes = 0;
  matched = 0;
  /** @type {Map<string, Frame>} */
  children = new Map();
  /** @type {Map<string, number>} */
  bands = new Map();
  /** @type {HTMLElement | null} */
  button = null;
  /** @type {string[]} */
  keys = [];
  /** It is a library's, and the verdict does not name it. */
  canFold = false;

  /**
   * @param {Frame | null} parent
   * @param {string} label
   * @param {string} detail
   */
  constructor(parent, label, detail = label) {
    this.parent = parent;
    this.label = label;
    this.detail = detail;
  }

  /**
   * @param {string} key
   * @param {string} label
   * @param {string} detail
   */
  child(key, label, detail = label) {
    const child = this.children.get(key) ?? new Frame(this, label, detail);
    if (!this.children.has(key)) child.keys = [...this.keys, key];
    this.children.set(key, child);
    return child;
  }

  /** @param {Holding} holding */
  add(holding) {
    this.bytes += holding.bytes;
    this.matched += holding.matches ? holding.bytes : 0;
    this.bands.set(holding.track.band, (this.bands.get(holding.track.band) ?? 0) + holding.bytes);
    this.parent?.add(holding);
  }

  /** That of the sort of memory that it mostly is, if there is one. */
  colour() {
    const [band] = [...this.bands].find(([, bytes]) => bytes > 0.8 * this.bytes) ?? [];
    return band ? BANDS[band].colour : "var(--line)";
  }

  /** Of a run of library frames with nothing branching off, keeps only the innermost. */
  shorten() {
    for (const [key, child] of this.children) {
      let last = child;
      while (last.canFold && last.children.size === 1 && last.largestFirst()[0].canFold) {
        last = last.largestFirst()[0];
      }
      last.parent = this;
      this.children.set(key, last);
      last.shorten();
    }
  }

  /**
   * @param {string[]} keys
   * @returns {Frame | undefined}
   */
  find(keys) {
    if (!this.keys.every((key, at) => key === keys[at])) return undefined;
    if (this.keys.length === keys.length) return this;
    return [...this.children.values()].map((child) => child.find(keys)).find(Boolean);
  }

  largestFirst() {
    return [...this.children.values()].sort((one, other) => other.bytes - one.bytes);
  }
}

/** @param {{file: string, line: number}} place */
function lineKey({ file, line }) {
  return `${file}:${line}`;
}

/**
 * @param {string} title
 * @param {Holding[]} holdings
 * @param {Usage[]} usages
 */
function frameTree(title, holdings, usages) {
  const parts = usages.flatMap((usage) => usage.parts.flatMap((part) => part.library_location ?? []));
  const named = new Set([...model.findings.flatMap(({ locations }) => locations), ...parts].map(lineKey));
  const root = new Frame(null, title);
  const withLibraries = field("libraries").checked;
  for (const holding of holdings) {
    const { track } = holding;
    const { name } = model.owners[track.owner];
    if (track.band === "other-processes") {
      root.child(track.band, BANDS[track.band].label).child(name, name).add(holding);
      continue;
    }
    const isShown = (/** @type {Place} */ at) =>
      at.users ||
      at === blamed(track) ||
      (withLibraries && (named.has(lineKey(at)) || !WRAPPER.test(at.function ?? "")));
    let frame = root.child(`${track.owner}`, name);
    for (const place of placesOf(track).filter(isShown)) {
      const detail = `${place.file}:${place.line}${place.function ? ` in ${place.function}` : ""}`;
      const label = `${placeName(place)} ${place.source ?? place.function ?? ""}`;
      frame = frame.child(lineKey(place), label, place.source ? `${detail}: ${place.source}` : detail);
      frame.canFold = !place.users && !named.has(lineKey(place));
    }
    const label = BANDS[track.band].label + (track.name ? `: ${track.name}` : "");
    frame.child(label, label).add(holding);
  }
  root.shorten();
  return root;
}

/**
 * @param {string} title
 * @param {Holding[]} holdings
 * @param {Usage[]} usages
 */
export function showFlame(title, holdings, usages) {
  const root = frameTree(title, holdings, usages);
  drawFlame(root, root.find(flameZoom.keys) ?? root);
  byId("frame").hidden = true;
}

/**
 * Puts the whole of a frame's text beside it, and inside the window.
 * @param {HTMLElement} frame
 * @param {string} text
 * @param {number} [x]
 */
function showTip(frame, text, x) {
  const [tip, { left, top, bottom }] = [byId("frame"), frame.getBoundingClientRect()];
  Object.assign(tip, { textContent: text, hidden: false });
  const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
  tip.style.left = `${Math.max(8, Math.min(x ?? left, room))}px`;
  tip.style.top = `${top > tip.offsetHeight + 12 ? top - tip.offsetHeight - 4 : bottom + 4}px`;
}

/**
 * @param {Frame} root
 * @param {Frame} focus the frame that takes the whole width
 */
function drawFlame(root, focus) {
  const callers = new Set();
  for (let frame = focus.parent; frame; frame = frame.parent) callers.add(frame);
  /** @type {Frame[][]} */
  const rows = [];
  /** @type {(frame: Frame, depth: number, left: number) => void} */
  const lay = (frame, depth, left) => {
    const width = Math.min(1, frame.bytes / focus.bytes);
    if (!(width >= NARROWEST)) return;
    rows[depth] ??= [];
    rows[depth].push(frame);
    frame.button = frameButton(root, frame, rows, depth);
    frame.button.style.cssText = `left: ${100 * left}%; width: ${100 * width}%; top: ${depth * ROW_HEIGHT}px`;
    frame.button.style.setProperty("--hue", frame.colour());
    const leadsToFocus = (/** @type {Frame} */ child) => child === focus || callers.has(child);
    for (const child of frame.largestFirst().filter((child) => !callers.has(frame) || leadsToFocus(child))) {
      lay(child, depth + 1, left);
      left += child.bytes / focus.bytes;
    }
  };
  lay(root, 0, 0);
  focus.button?.setAttribute("tabindex", "0");
  byId("flame").replaceChildren(...rows.flat().flatMap((frame) => frame.button ?? []));
  byId("flame").style.height = `${rows.length * ROW_HEIGHT}px`;
}

/**
 * @param {Frame} root
 * @param {Frame} frame
 * @param {Frame[][]} rows
 * @param {number} depth
 */
function frameButton(root, frame, rows, depth) {
  const share = `${((100 * frame.bytes) / root.bytes).toFixed(1)}%`;
  const description = `${size(frame.bytes)} (${share}) ${frame.detail}`;
  const zoomTo = (/** @type {Frame} */ target) => {
    flameZoom.keys = target.keys;
    flameZoom.onChange();
    drawFlame(root, target);
    target.button?.focus();
  };
  const attributes = {
    class: frame.matched > 0 ? "frame" : "frame dim",
    tabindex: "-1",
    "aria-label": description,
  };
  const text = element("span", {}, element("b", {}, size(frame.bytes)), ` ${frame.label}`);
  const made = button(attributes, () => zoomTo(frame), text);
  made.addEventListener("mousemove", (event) => showTip(made, description, event.clientX));
  made.addEventListener("focus", () => showTip(made, description));
  for (const event of ["mouseleave", "blur"]) {
    made.addEventListener(event, () => byId("frame").toggleAttribute("hidden", true));
  }
  made.addEventListener("keydown", (event) => {
    const at = rows[depth].indexOf(frame);
    /** @type {Record<string, Frame | null | undefined>} */
    const neighbours = {
      ArrowLeft: rows[depth][at - 1],
      ArrowRight: rows[depth][at + 1],
      ArrowUp: frame.parent,
      ArrowDown: rows[depth + 1]?.find((other) => other.parent === frame),
    };
    if (event.key === "Escape") zoomTo(root);
    if (event.key in neighbours) event.preventDefault();
    neighbours[event.key]?.button?.focus();
  });
  return made;
}
