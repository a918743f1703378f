// One device's stacked timeline, with its legend. It also says which moment is chosen.

import { swatch, tile } from "./bands.js";
import { layersByProcess, layersByRole } from "./data.js";
import { byId, element, field, table, themed } from "./dom.js";
import { drawOverlays } from "./overlays.js";
import { count, duration, size } from "./words.js";

const PLOT_HEIGHT = 280;
/** The recording's resolution, in seconds. */
const TICK = 1e-4;
/** A capacity further above the peak than this would flatten the picture. */
const HEADROOM_SHOWN = 3;

/**
 * The last of some rising values that is at most `value`, or else the first.
 * @param {number[]} values
 * @param {number} value
 */
function lastAtMost(values, value) {
  return Math.max(
    0,
    values.findLastIndex((other) => other <= value),
  );
}

/**
 * Where each moment begins, and where the last ends. Those of one tick share it out.
 * @param {number[]} seconds
 * @param {boolean} byTime
 */
function positions(seconds, byTime) {
  const xs = seconds.map((time, at) => {
    const first = seconds.indexOf(time);
    return byTime ? time + (TICK * (at - first)) / (seconds.lastIndexOf(time) - first + 1) : at;
  });
  const last = xs[xs.length - 1];
  return [...xs, last + (byTime ? Math.max(TICK, (last - xs[0]) / 100) : 1)];
}

/**
 * Whether most of the action takes little of the time, as in a short job after a long import.
 * @param {Chart} chart
 */
export function isBursty({ seconds, summarised }) {
  const at = (/** @type {number} */ share) => seconds[Math.floor(share * (seconds.length - 1))];
  return summarised.length === 0 && at(0.9) - at(0.1) < 0.35 * (at(1) - at(0));
}

/**
 * Such as "at 12.3 s, step 41".
 * @param {Chart} chart
 * @param {number} moment
 */
export function when({ seconds, backwards, summarised }, moment) {
  const span = seconds[seconds.length - 1] - seconds[0];
  const time =
    span > 0 && `${summarised.includes(moment) ? "around" : "at"} ${duration(seconds[moment], span / 1000)}`;
  return [time, backwards[moment] > 0 && `step ${count(backwards[moment])}`].filter(Boolean).join(", ");
}

export class Timeline {
  /**
   * @param {Device} device
   * @param {Chart} chart
   * @param {number} moment
   * @param {(moment: number) => void} onChoose
   */
  constructor(device, chart, moment, onChoose) {
    this.device = device;
    this.chart = chart;
    this.moment = moment;
    this.onChoose = onChoose;
    this.hasTimes = chart.seconds[0] < chart.seconds[chart.seconds.length - 1];
    this.byTime = this.hasTimes && field("spacing").value === "time";
    this.xs = positions(chart.seconds, this.byTime);
    this.layers = field("grouping").value === "role" ? layersByRole(chart) : layersByProcess(chart, device);
    this.plot = this.draw();
    this.listen();
    this.showLegend(moment);
  }

  draw() {
    // Each layer is filled down to zero, so the tallest is drawn first.
    const sums = this.xs.map(() => 0);
    const tops = this.layers.map(({ bytes }) =>
      [...bytes, bytes[bytes.length - 1]].map((own, at) => {
        sums[at] += own;
        return sums[at];
      }),
    );
    /** @returns {import("uplot").Series} */
    const series = (/** @type {Layer} */ layer) => ({
      fill: (plot) => plot.ctx.createPattern(tile(layer), "repeat") ?? layer.colour,
      width: 0,
      points: { show: false },
      paths: uPlot.paths.stepped?.({ align: 1 }),
    });
    const line = { stroke: themed("grid"), width: 1 };
    const axis = { stroke: themed("muted"), font: `11px ${themed("font")}`, grid: line, ticks: line };
    /** @type {import("uplot").Options} */
    const options = {
      width: byId("plot").clientWidth,
      height: PLOT_HEIGHT,
      padding: [22, 24, 0, 0],
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { x: true, y: false, dist: 4 } },
      scales: { x: { time: false }, y: { range: (_plot, _least, most) => [0, this.ceiling(most)] } },
      axes: [
        { ...axis, size: 28, space: 90, values: (_plot, ticks) => this.timeLabels(ticks) },
        {
          ...axis,
          size: 74,
          incrs: Array.from({ length: 50 }, (_, power) => 2 ** power),
          values: (_plot, ticks) => ticks.map(size),
        },
      ],
      series: [{}, ...this.layers.map(series).reverse()],
      hooks: {
        draw: [(plot) => drawOverlays(plot, { ...this, place: (seconds) => this.place(seconds) })],
        setCursor: [(plot) => this.showLegend(this.hovered(plot) ?? this.moment)],
        setScale: [(plot) => byId("unzoom").toggleAttribute("disabled", this.isWhole(plot))],
      },
    };
    return new uPlot(options, [this.xs, ...tops.reverse()], byId("plot"));
  }

  listen() {
    // uPlot swallows the click that ends a drag.
    this.plot.over.addEventListener("click", (event) => {
      const x = event.clientX - this.plot.over.getBoundingClientRect().left;
      this.choose(lastAtMost(this.xs, this.plot.posToVal(x, "x")));
    });
  }

  /** @param {number} highest */
  ceiling(highest) {
    const capacity = this.device.total ?? 0;
    return 1.08 * Math.max(1, highest, capacity <= HEADROOM_SHOWN * highest ? capacity : 0);
  }

  /** @param {number[]} ticks */
  timeLabels(ticks) {
    const { seconds } = this.chart;
    const times = ticks.map((x) => (this.byTime ? x : seconds[Math.min(Math.floor(x), seconds.length - 1)]));
    const precision =
      (times[times.length - 1] - times[0]) / (this.byTime ? ticks.length - 1 : 10 * ticks.length) || TICK;
    return times.map((time) => (this.hasTimes ? duration(time, precision * 1.001) : ""));
  }

  /** @param {number} seconds */
  place(seconds) {
    return this.byTime ? seconds : lastAtMost(this.chart.seconds, seconds);
  }

  /** @param {Plot} plot */
  isWhole({ scales: { x } }) {
    return x.min === this.xs[0] && x.max === this.xs.at(-1);
  }

  /** @param {Plot} plot */
  hovered(plot) {
    const left = plot.cursor.left ?? -1;
    return left < 0 ? null : Math.min(lastAtMost(this.xs, plot.posToVal(left, "x")), this.xs.length - 2);
  }

  /** @param {number} moment */
  showLegend(moment) {
    const row = (/** @type {Layer} */ layer) =>
      element(
        "tr",
        {},
        element("td", {}, swatch(layer), layer.label),
        element("td", {}, size(layer.bytes[moment])),
      );
    const used = size(this.layers.reduce((bytes, layer) => bytes + layer.bytes[moment], 0));
    byId("legend").replaceChildren(
      table([when(this.chart, moment) || "in all", used], this.layers.map(row).reverse()),
    );
  }

  /** @param {number} moment */
  choose(moment) {
    this.moment = Math.min(Math.max(moment, 0), this.chart.seconds.length - 1);
    const { min = 0, max = 0 } = this.plot.scales.x;
    if (this.xs[this.moment] < min || this.xs[this.moment] > max) this.zoom(1);
    else this.plot.redraw(false);
    this.showLegend(this.moment);
    this.onChoose(this.moment);
  }

  /** @param {number} factor by which the span in view changes, around the chosen moment */
  zoom(factor) {
    const [first, last] = [this.xs[0], this.xs[this.xs.length - 1]];
    const { min = first, max = last } = this.plot.scales.x;
    const span = Math.max((max - min) * factor, this.byTime ? TICK : 4);
    const from = Math.max(first, Math.min(this.xs[this.moment] - span / 2, last - span));
    this.plot.setScale("x", { min: from, max: Math.min(last, from + span) });
  }

  nextFailure() {
    const moments = this.chart.failures.map(([moment]) => moment).sort((one, other) => one - other);
    this.choose(moments.find((moment) => moment > this.moment) ?? moments[0] ?? this.moment);
  }

  resize() {
    this.plot.setSize({ width: byId("plot").clientWidth, height: PLOT_HEIGHT });
  }

  /** @param {KeyboardEvent} event */
  press(event) {
    const move = (/** @type {number} */ moments) => () => this.choose(this.moment + moments);
    /** @type {Record<string, () => void>} */
    const actions = {
      ArrowLeft: move(-1),
      ArrowRight: move(1),
      PageDown: move(-25),
      PageUp: move(25),
      Home: move(-Infinity),
      End: move(Infinity),
      "+": () => this.zoom(0.5),
      "=": () => this.zoom(0.5),
      "-": () => this.zoom(2),
      0: () => this.zoom(Infinity),
      p: () => this.choose(this.chart.peak),
      o: () => this.nextFailure(),
    };
    if (!actions[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    actions[event.key]();
  }
}
