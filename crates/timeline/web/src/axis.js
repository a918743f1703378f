// Where a chart's moments lie along the plot, and which of them each pixel shows.

import { sum } from "./data.js";

/** The recording's resolution, in seconds. */
export const TICK = 1e-4;

/**
 * The index of the last of some rising values that is at most `value`, or else 0.
 * @param {number[]} values
 * @param {number} value
 */
export function lastAtMost(values, value) {
  return Math.max(
    0,
    values.findLastIndex((other) => other <= value),
  );
}

/**
 * Carries a value from one rising scale to another, in proportion between their points.
 * @param {number} value
 * @param {number[]} from
 * @param {number[]} to
 */
function carry(value, from, to) {
  const at = Math.min(lastAtMost(from, value), from.length - 2);
  const share = Math.min(Math.max((value - from[at]) / (from[at + 1] - from[at]), 0), 1);
  return to[at] + share * (to[at + 1] - to[at]);
}

export class Axis {
  /**
   * @param {Chart} chart
   * @param {boolean} byTime
   */
  constructor(chart, byTime) {
    const { seconds } = chart;
    // The moments of one tick share it out.
    const starts = seconds.map((time, at) => {
      const first = seconds.indexOf(time);
      return time + (TICK * (at - first)) / (seconds.lastIndexOf(time) - first + 1);
    });
    const last = starts[starts.length - 1];
    /** When each moment begins, and when the last ends. */
    this.times = [...starts, last + Math.max(TICK, (last - starts[0]) / 100)];
    /** The same, in the plot's units. */
    this.xs = byTime ? this.times : this.times.map((_, at) => at);
    this.used = sum(chart, () => true);
    this.idle = sum(chart, ({ band }) => band === "idle-cache");
    this.cache = { key: "", columns: /** @type {number[]} */ ([]) };
  }

  /** @param {number} x */
  toSeconds(x) {
    return carry(x, this.xs, this.times);
  }

  /** @param {number} seconds */
  fromSeconds(seconds) {
    return carry(seconds, this.times, this.xs);
  }

  /**
   * Of the moments that touch a stretch, the one that uses most, and of those the one with least idle.
   * @param {number} from
   * @param {number} to
   * @param {number} first the moment in which the stretch begins
   */
  fullest(from, to, first = Math.min(lastAtMost(this.xs, from), this.used.length - 1)) {
    const { xs, used, idle } = this;
    let best = first;
    for (let at = first + 1; at < used.length && xs[at] < to; at++) {
      if (used[at] > used[best] || (used[at] === used[best] && idle[at] < idle[best])) best = at;
    }
    return best;
  }

  /**
   * The fullest moment under each pixel, so that no spike is too brief to be seen or clicked.
   * @param {Plot} plot
   */
  columns({ scales, bbox }) {
    const { min = 0, max = 0 } = scales.x;
    const count = Math.max(1, Math.round(bbox.width / uPlot.pxRatio));
    const key = `${min} ${max} ${count}`;
    if (this.cache.key !== key) {
      const edge = (/** @type {number} */ column) => min + ((max - min) * column) / count;
      let first = 0;
      const columns = Array.from({ length: count }, (_, column) => {
        while (first + 1 < this.used.length && this.xs[first + 1] <= edge(column)) first++;
        return this.fullest(edge(column), edge(column + 1), first);
      });
      this.cache = { key, columns };
    }
    return this.cache.columns;
  }

  /**
   * The area under a series, a pixel at a time.
   * @param {Plot} plot
   * @param {number} series
   */
  outline(plot, series) {
    const { left, width } = plot.bbox;
    const [columns, fill] = [this.columns(plot), new Path2D()];
    const x = (/** @type {number} */ column) => Math.round(left + (width * column) / columns.length);
    const y = (/** @type {number} */ bytes) => Math.round(plot.valToPos(bytes, "y", true));
    fill.moveTo(x(0), y(0));
    columns.forEach((moment, column) => {
      const top = y(plot.data[series][moment] ?? 0);
      fill.lineTo(x(column), top);
      fill.lineTo(x(column + 1), top);
    });
    fill.lineTo(x(columns.length), y(0));
    return { fill };
  }
}
