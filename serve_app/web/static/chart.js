// One figure, with its recent values drawn beneath it.

import { element } from "./dom.js";

const WINDOW_MS = 120_000;
const GAP_MS = 10_000; // a longer wait between two values is drawn as a gap
const [WIDTH, HEIGHT] = [240, 40];

function shape(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

export class Chart {
  #points = [];
  #value = element("strong");
  #peak = element("small");
  #area = shape("path", { class: "area" });
  #line = shape("path", { class: "line" });

  /** The scale runs from 0 to the highest value in view, or to `least` if that is more. */
  constructor(label, { unit = "", least = 1 } = {}) {
    Object.assign(this, { unit, least });
    const box = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true };
    const drawing = shape("svg", box);
    drawing.append(this.#area, this.#line);
    const caption = element("figcaption", {}, label, this.#peak);
    this.node = element("figure", { className: "chart", ariaLabel: label }, caption, this.#value, drawing);
  }

  add(now, value) {
    this.#points = [...this.#points.filter((point) => now - point.at <= WINDOW_MS), { at: now, value }];
    const peak = Math.max(...this.#points.map((point) => point.value));
    this.#value.textContent = this.#text(value);
    this.#peak.textContent = peak ? `peak ${this.#text(peak)}` : "";
    const x = (point) => (WIDTH * (1 - (now - point.at) / WINDOW_MS)).toFixed(1);
    const y = (point) => (HEIGHT * (1 - point.value / Math.max(peak, this.least))).toFixed(1);
    const trace = (run) => run.map((point) => `${x(point)},${y(point)}`).join(" ");
    const runs = this.#runs();
    this.#line.setAttribute("d", runs.map((run) => `M${trace(run)}`).join(""));
    const outline = (run) => `M${x(run[0])},${HEIGHT} ${trace(run)} ${x(run.at(-1))},${HEIGHT}z`;
    this.#area.setAttribute("d", runs.map(outline).join(""));
  }

  /** The present value is not known. The earlier ones stay. */
  showUnknown() {
    this.#value.textContent = "–";
  }

  get isFlat() {
    return this.#points.every((point) => !point.value);
  }

  #runs() {
    const runs = [];
    for (const point of this.#points) {
      if (runs.length && point.at - runs.at(-1).at(-1).at <= GAP_MS) runs.at(-1).push(point);
      else runs.push([point]);
    }
    return runs;
  }

  #text(value) {
    return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 }) + this.unit;
  }
}
