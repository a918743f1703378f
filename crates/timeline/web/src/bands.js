// How each sort of memory looks. The hues are Okabe and Ito's, which stay apart in colour blindness.

import { element, themed } from "./dom.js";

const BLUE = "#0072b2";
const SKY = "#56b4e9";
const GREEN = "#009e73";
const YELLOW = "#f0e442";
const ORANGE = "#e69f00";
const VERMILION = "#d55e00";
const PURPLE = "#cc79a7";
const GREY = "#7d8590";
const PALE = "#9aa4b04d";
const HUES = [BLUE, ORANGE, GREEN, PURPLE, SKY, VERMILION, YELLOW];

/**
 * From the bottom of the stack up: what sits still lies under what moves.
 * @type {Record<string, Look>}
 */
export const BANDS = {
  "other-processes": { label: "other processes", colour: GREY, pattern: "rising" },
  context: { label: "context and kernels", colour: GREY },
  library: { label: "libraries", colour: YELLOW, pattern: "falling" },
  unexplained: { label: "unexplained", colour: GREY, pattern: "dots" },
  parameter: { label: "parameters", colour: BLUE },
  buffer: { label: "module buffers", colour: BLUE, pattern: "dots" },
  "optimizer-state": { label: "optimizer state", colour: SKY },
  communication: { label: "communication buffers", colour: PURPLE, pattern: "rising" },
  workspace: { label: "workspaces", colour: YELLOW },
  ipc: { label: "shared by IPC", colour: VERMILION, pattern: "falling" },
  sent: { label: "sent by IPC", colour: VERMILION, pattern: "rising" },
  other: { label: "other tensors", colour: PURPLE },
  input: { label: "inputs", colour: SKY, pattern: "falling" },
  gradient: { label: "gradients", colour: GREEN, pattern: "dots" },
  activation: { label: "activations", colour: ORANGE },
  tensors: { label: "tensors, not itemised", colour: ORANGE, pattern: "falling" },
  "idle-cache": { label: "idle cache", colour: PALE },
};

/**
 * @param {string} label
 * @param {number} index
 * @returns {Look}
 */
export function numberedLook(label, index) {
  const pattern = /** @type {const} */ ([undefined, "rising", "dots", "falling"])[index % 4];
  return { label, colour: HUES[index % HUES.length], pattern };
}

/** @param {Look} look */
export function tile({ colour, pattern }) {
  const side = Math.round(8 * devicePixelRatio);
  const canvas = element("canvas", { width: `${side}`, height: `${side}` });
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.fillStyle = colour;
  pen.fillRect(0, 0, side, side);
  pen.fillStyle = themed("panel");
  pen.globalAlpha = 0.55;
  if (pattern === "dots") pen.fillRect(side / 4, side / 4, side / 4, side / 4);
  for (let x = 0; x < side && pattern && pattern !== "dots"; x++) {
    pen.fillRect(x, pattern === "rising" ? side - 1 - x : x, 1, side / 8);
  }
  return canvas;
}

/** @type {Map<string, string>} */
const swatchImages = new Map();

/** @param {Look} look */
export function swatch(look) {
  const key = `${look.colour} ${look.pattern} ${themed("panel")}`;
  const image = swatchImages.get(key) ?? tile(look).toDataURL();
  swatchImages.set(key, image);
  return element("i", { class: "swatch", style: `background-image: url(${image})` });
}
