// Ties the views together: which device is shown, and which moment.

import { readAddress, writeAddress } from "./address.js";
import { showCapacity } from "./capacity.js";
import { deviceOf, failureOf, holdingsAt, model, total, unpack } from "./data.js";
import { button, byId, element, field } from "./dom.js";
import { showFindings, showHeader } from "./findings.js";
import { flameZoom, showFlame } from "./flame.js";
import { showLines } from "./lines.js";
import { showMap } from "./map.js";
import { isBursty, Timeline, when } from "./timeline.js";
import { deviceName, size } from "./words.js";

/** @type {Timeline | undefined} */
let timeline;
/** @type {Device | undefined} */
let wantedDevice;

/** @param {Device} device */
function deviceTitle({ device, node, source }) {
  return deviceName(device) + (node === null ? "" : ` on node ${node}`) + (source ? ` in ${source}` : "");
}

function showMoment() {
  if (!timeline) return;
  const { device, chart, moment } = timeline;
  const query = field("search").value;
  const holdings = holdingsAt(chart, moment, query);
  const isPeak = moment === chart.peak && chart.seconds.length > 1;
  const failure = chart.failures.find(([at]) => at === moment)?.[1];
  const isShared = chart.tracks.some(({ band }) => band === "other-processes");
  const peak = isShared ? "at the job's peak" : "at its peak";
  const occasion = [isPeak && peak, when(chart, moment), failure && `when ${failure}`].filter(Boolean);
  const used = size(total(holdings)) + (device.total === null ? "" : ` of ${size(device.total)}`);
  const title = `${[deviceTitle(device), occasion.join(", ")].join(" ").trim()}: ${used}`;
  byId("moment").textContent = title;
  byId("matches").textContent = query && `${size(total(holdings.filter(({ matches }) => matches)))} match`;
  byId("plot").ariaValueMax = `${chart.seconds.length - 1}`;
  byId("plot").ariaValueNow = `${moment}`;
  byId("plot").ariaValueText = title;
  showFlame(deviceTitle(device), holdings, chart.usages);
  showLines(holdings);
  rememberView();
}

/** The first view is left out, so that a page that has been written again opens afresh at a reload. */
function rememberView() {
  if (timeline && "ready" in document.body.dataset) writeAddress(timeline.view());
}

/**
 * @param {Chart} chart
 * @param {View} view
 */
function drawTimeline(chart, view) {
  timeline?.plot.destroy();
  byId("timeline-section").classList.toggle("still", chart.seconds.length < 2);
  byId("to-failure").hidden = chart.failures.length === 0;
  timeline = new Timeline(chart, view, { onChoose: showMoment, onZoom: rememberView });
}

function redrawTimeline() {
  if (timeline) drawTimeline(timeline.chart, timeline.view());
}

/**
 * @param {View} view
 * @param {Finding} [finding] if it is of a failure, that is the moment shown
 */
async function showView(view, finding) {
  wantedDevice = view.device;
  const chart = await unpack(view.device);
  if (wantedDevice !== view.device) return;
  if (!timeline && !location.hash.includes("space=") && isBursty(chart)) field("spacing").value = "activity";
  showTabs(view.device);
  drawTimeline(chart, { ...view, moment: view.moment ?? (finding && failureOf(finding, chart)) });
  showMoment();
  showCapacity(deviceTitle(view.device), chart.usages, view.owner);
}

/**
 * Keeps the stretch of time that is in view.
 * @param {Device} device
 */
function showDevice(device) {
  return showView({ device, zoom: timeline?.zoomed });
}

/** @param {Device} shown */
function showTabs(shown) {
  const hadFocus = byId("devices").contains(document.activeElement);
  const tab = (/** @type {Device} */ device) => {
    const attributes = { "aria-pressed": `${device === shown}`, title: device.name ?? "" };
    const name = deviceTitle({ ...device, node: null });
    return button(attributes, () => showDevice(device), name, element("small", {}, ` ${size(device.peak)}`));
  };
  const neighbours = model.devices.filter(({ node }) => node === shown.node);
  const tabs = neighbours.map(tab);
  byId("devices").replaceChildren(...tabs);
  if (hadFocus) tabs[neighbours.indexOf(shown)].focus();
  field("node").value = `${shown.node}`;
}

/**
 * @param {View} view
 * @param {string} query
 * @param {Finding} [finding]
 */
async function goTo(view, query = "", finding) {
  field("search").value = query;
  flameZoom.keys = [];
  await showView(view, finding);
  byId("timeline-section").scrollIntoView();
  byId("plot").focus({ preventScroll: true });
}

/** @param {Device[]} devices */
function fullest(devices) {
  const gpus = devices.filter(({ device }) => device !== "cpu");
  return (gpus.length > 0 ? gpus : devices).toSorted((one, other) => other.peak - one.peak).at(0);
}

/** @param {boolean} dark */
function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  byId("theme").ariaPressed = `${dark}`;
  redrawTimeline();
  showMoment();
}

function wireControls() {
  flameZoom.onChange = rememberView;
  const nodes = model.nodes.filter(({ node }) => model.devices.some((device) => device.node === node));
  byId("node").append(
    ...nodes.map(({ node, host }) => element("option", { value: `${node}` }, `node ${node} (${host})`)),
  );
  byId("node").hidden = nodes.length === 0;
  byId("node").addEventListener("change", () => {
    const device = fullest(model.devices.filter(({ node }) => `${node}` === field("node").value));
    if (device) showDevice(device);
  });
  byId("grouping").addEventListener("change", redrawTimeline);
  byId("spacing").addEventListener("change", redrawTimeline);
  byId("to-peak").addEventListener("click", () => timeline?.choose(timeline.chart.peak));
  byId("to-failure").addEventListener("click", () => timeline?.nextFailure());
  byId("unzoom").addEventListener("click", () => timeline?.zoom(Infinity));
  byId("plot").addEventListener("keydown", (event) => timeline?.press(event));
  byId("search").addEventListener("input", showMoment);
  byId("libraries").addEventListener("change", showMoment);
  byId("theme").addEventListener("click", () => setTheme(byId("theme").ariaPressed !== "true"));
  addEventListener("resize", () => timeline?.resize());
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === byId("search")) return;
    event.preventDefault();
    field("search").focus();
    field("search").select();
  });
  addEventListener("hashchange", () => {
    const view = readAddress();
    if (view) showView(view);
  });
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
setTheme(prefersDark.matches);
showHeader();
showFindings(goTo);
showMap(goTo);
wireControls();
const firstDevice = (model.findings.length > 0 && deviceOf(0)) || fullest(model.devices);
byId("timeline-section").hidden = byId("moment-section").hidden = !firstDevice;
byId("page").hidden = false;
const sentView = readAddress();
if (firstDevice) await showView(sentView ?? { device: firstDevice }, model.findings[0]);
if (sentView) {
  // An address that the page wrote for itself is there at a reload too, when the browser keeps the place.
  const [arrival] = /** @type {PerformanceNavigationTiming[]} */ (performance.getEntriesByType("navigation"));
  if (arrival?.type === "navigate") byId("timeline-section").scrollIntoView();
}
document.body.dataset.ready = "";
