// A figure's latest value, over a small plot of its history. The plot starts at zero.

import { html, svg, write } from "./dom.js";
import { SPAN_MS } from "./history.js";

const WIDTH = 120;
const HEIGHT = 30;
const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

export const number = (value) => digits.format(value);
export const duration = (s) => (s < 1 ? `${number(+(1000 * s).toFixed(2))} ms` : `${number(s)} s`);

export class Plot {
  #value = html("b");
  #remark = html("span", { class: "remark" });
  #area = svg("path", { class: "area" });
  #line = svg("path", { class: "line" });
  #failures = svg("path", { class: "failures" });

  constructor(field, label, format) {
    this.field = field;
    this.format = format;
    const box = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" };
    this.element = html("span", { class: `plot ${field}` },
      html("span", { class: "label" }, label, this.#remark),
      this.#value,
      svg("svg", { ...box, "aria-hidden": true }, this.#area, this.#failures, this.#line));
  }

  draw(points, remark = "") {
    const values = points.map((point) => point[this.field]);
    const peak = Math.max(0, ...values.filter(Number.isFinite));
    const drawn = runs(points, values, peak);
    this.#line.setAttribute("d", drawn.map(line).join(""));
    this.#area.setAttribute("d", drawn.map(area).join(""));
    if (this.field === "rate") {
      const failures = points.map((point) => point.failures || NaN);
      this.#failures.setAttribute("d", runs(points, failures, peak).map(area).join(""));
    }
    this.element.title = peak ? `Peak: ${this.format(peak)}` : "";
    write(this.#value, Number.isFinite(values.at(-1)) ? this.format(values.at(-1)) : "–");
    write(this.#remark, remark);
  }
}

/** The coordinates of each unbroken run of known values. */
function runs(points, values, peak) {
  const found = [[]];
  points.forEach(({ time }, index) => {
    if (!Number.isFinite(values[index])) return found.push([]);
    const x = WIDTH * (1 - (points.at(-1).time - time) / SPAN_MS);
    const y = HEIGHT - (HEIGHT - 3) * (peak && values[index] / peak);
    found.at(-1).push([x.toFixed(1), y.toFixed(1)]);
  });
  return found.filter((run) => run.length);
}

const line = (run) => `M${run.join("L")}h0`; // With h0, a lone point is a dot.
const area = (run) => `${line(run)}V${HEIGHT}H${run[0][0]}z`;
