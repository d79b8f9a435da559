"use strict";
// Names are the user's text, so they only ever enter the page as text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const BOX = { width: 360, height: 230, left: 34, right: 350, top: 8, bottom: 194 };
const field = (id) => document.getElementById(id);

function make(space, tag, attributes, children) {
  const element = document.createElementNS(`http://www.w3.org/${space}`, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) => make("1999/xhtml", tag, attributes, children);
const svg = (tag, attributes, ...children) => make("2000/svg", tag, attributes, children);

function ticked(id, names) {
  const boxes = field(id).querySelectorAll("input");
  return names.filter((_, place) => boxes[place].checked);
}

const pen = (run) => ({ stroke: run.colour, "stroke-dasharray": run.dashes, "stroke-width": 2, fill: "none" });

function frame(x, y, floor) {
  const parts = [];
  for (let tenth = Math.round(floor * 10); tenth <= 10; tenth++) {
    const at = y(tenth / 10);
    parts.push(svg("line", { x1: BOX.left, x2: BOX.right, y1: at, y2: at, class: "grid" }));
    parts.push(svg("text", { x: BOX.left - 6, y: at + 4, "text-anchor": "end" }, (tenth / 10).toFixed(1)));
  }
  for (const depth of [0, 0.25, 0.5, 0.75, 1]) {
    parts.push(svg("text", { x: x(depth), y: BOX.bottom + 15, "text-anchor": "middle" }, `${depth}`));
  }
  parts.push(svg("text", { x: x(0.5), y: BOX.height - 5, "text-anchor": "middle" }, "Depth"));
  return parts;
}

const metricOf = (run) => field("metric").value || run.metric;
const curveOf = (run) => run.metrics[metricOf(run)];

function shapes(run, x, y) {
  const { values, band } = curveOf(run);
  const place = (layer, value) => `${x(layer / values.length)},${y(value)}`;
  const step = (value, layer) =>
    value === null ? "" : `${values[layer - 1] == null ? "M" : "L"}${place(layer, value)}`;
  const parts = [svg("path", { class: "curve", d: values.map(step).join(""), ...pen(run) })];
  if (field("bands").checked && band) {
    const edge = (end) => band.flatMap((ends, layer) => (ends ? [place(layer, ends[end])] : []));
    const points = [...edge(0), ...edge(1).reverse()].join(" ");
    parts.unshift(svg("polygon", { class: "band", points, fill: pen(run).stroke, opacity: 0.13 }));
  }
  if (metricOf(run) === run.metric && run.depth !== null) {
    parts.push(svg("circle", { cx: x(run.depth / values.length), cy: y(values[run.depth]), r: 3.5, fill: pen(run).stroke }));
  }
  return svg("g", {}, ...parts);
}

const chancesOf = (runs) => [...new Set(runs.map((run) => curveOf(run).chance))].filter((v) => v !== null);

function chanceLines(runs, y) {
  const levels = chancesOf(runs);
  const line = (level) => svg("line", { x1: BOX.left, x2: BOX.right, y1: y(level), y2: y(level), class: "chance" });
  const name = () => svg("text", { x: BOX.right, y: y(Math.min(...levels)) + 11, "text-anchor": "end" }, "chance");
  return levels.length ? [...levels.map(line), name()] : [];
}

function reading(run, depth) {
  const { values, band, points } = curveOf(run);
  const layer = Math.min(values.length - 1, Math.round(depth * values.length));
  const ends = band?.[layer];
  const interval = ends ? ` (${ends[0].toFixed(3)} to ${ends[1].toFixed(3)})` : "";
  const value = `layer ${layer}: ${values[layer]?.toFixed(3) ?? "undefined"}${interval}`;
  return [value, ...(points[layer] ?? [])].join(", ");
}

function chart(heading, runs) {
  const scores = runs.flatMap((run) => [curveOf(run).values, ...(curveOf(run).band ?? [])].flat());
  const lowest = Math.min(0.5, ...chancesOf(runs).map((level) => level - 0.06), ...scores.filter((v) => v !== null));
  const floor = Math.max(-0.5, Math.floor(10 * lowest) / 10);
  const x = (depth) => BOX.left + depth * (BOX.right - BOX.left);
  const y = (value) => BOX.bottom - ((Math.max(value, floor) - floor) / (1 - floor)) * (BOX.bottom - BOX.top);
  const cursor = svg("line", { y1: BOX.top, y2: BOX.bottom, class: "chance", visibility: "hidden" });
  const drawn = runs.map((run) => shapes(run, x, y));
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${BOX.width} ${BOX.height}`, role: "img", tabindex: 0, "aria-label": heading },
    ...frame(x, y, floor),
    ...chanceLines(runs, y),
    ...drawn,
    cursor,
  );
  const readings = runs.map(() => html("span", {}));
  const sample = (run) => svg("svg", {}, svg("path", { d: "M0,5H40", ...pen(run) }));
  const titles = new Set(runs.map((run) => curveOf(run).title));
  const remark = (run) => html("small", {}, ...[titles.size > 1 && curveOf(run).title, run.settings].filter(Boolean).map((each) => ` (${each})`));
  const legend = runs.map((run, place) => html("li", {}, html("button", { type: "button" }, sample(run), run.name), remark(run), readings[place]));
  let chosen = null;
  legend.forEach((entry, place) =>
    entry.addEventListener("click", () => {
      chosen = chosen === place ? null : place;
      for (const parts of [drawn, legend]) {
        parts.forEach((part, other) => part.classList.toggle("faint", chosen !== null && other !== chosen));
      }
    }),
  );

  let depth = 0;
  function point(at) {
    depth = Math.max(0, Math.min(1, at));
    for (const name of ["x1", "x2"]) cursor.setAttribute(name, x(depth));
    cursor.setAttribute("visibility", "visible");
    runs.forEach((run, place) => (readings[place].textContent = reading(run, depth)));
  }
  for (const kind of ["pointerdown", "pointermove"]) {
    plot.addEventListener(kind, (event) => {
      const inside = new DOMPoint(event.clientX, event.clientY).matrixTransform(plot.getScreenCTM().inverse());
      point((inside.x - BOX.left) / (BOX.right - BOX.left));
    });
  }
  plot.addEventListener("keydown", (event) => {
    const way = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (way) point(depth + way / Math.max(...runs.map((run) => curveOf(run).values.length)));
  });
  return html("figure", {}, html("h3", {}, heading, html("small", {}, ` ${[...titles].join(" or ")}`)), plot, html("ul", {}, ...legend));
}

function draw() {
  const models = ticked("models", data.models.map((each) => each.name));
  const datasets = ticked("datasets", data.datasets);
  const runs = data.runs.filter(
    (run) => models.includes(run.model) && datasets.includes(run.dataset) && (field("variants").checked || run.isMain) && curveOf(run),
  );
  const byHeading = new Map(runs.map((run) => [run.heading, []]));
  for (const run of runs) byHeading.get(run.heading).push(run);
  const charts = [...byHeading].map(([heading, own]) => chart(heading, own));
  field("charts").replaceChildren(...(charts.length ? charts : [html("p", {}, "No run has these models, datasets and metric.")]));
}

for (const button of document.querySelectorAll("fieldset button")) {
  button.addEventListener("click", () => {
    for (const box of button.parentElement.querySelectorAll("input")) box.checked = button.value === "all";
    draw();
  });
}
document.querySelector("form").addEventListener("change", draw);
draw();
