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

const sample = (run) => svg("svg", { class: "sample" }, svg("path", { d: "M0,5H44", ...pen(run) }));

// The axis counts layers if all lines have the same number of `layers`. Otherwise that is null.
function frame(x, y, floor, layers) {
  const parts = [];
  for (let tenth = Math.round(floor * 10); tenth <= 10; tenth++) {
    const at = y(tenth / 10);
    parts.push(svg("line", { x1: BOX.left, x2: BOX.right, y1: at, y2: at, class: "grid" }));
    parts.push(svg("text", { x: BOX.left - 6, y: at + 4, "text-anchor": "end" }, (tenth / 10).toFixed(1)));
  }
  const step = [1, 2, 5, 10, 20, 50].find((each) => layers / each <= 9) ?? 100;
  const ticks = layers ? Array.from({ length: Math.ceil(layers / step) }, (_, at) => at * step) : [0, 0.25, 0.5, 0.75, 1];
  for (const tick of ticks) {
    parts.push(svg("text", { x: x(tick / (layers ?? 1)), y: BOX.bottom + 15, "text-anchor": "middle", class: "tick" }, `${tick}`));
  }
  const title = layers ? `Layer (of ${layers}, from 0)` : "Depth (layer / number of layers)";
  parts.push(svg("text", { x: x(0.5), y: BOX.height - 5, "text-anchor": "middle" }, title));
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

const distinct = (values) => [...new Set(values)].filter((value) => value !== null);
const chancesOf = (runs) => distinct(runs.map((run) => curveOf(run).chance));
const bagsOf = (runs) => distinct(runs.map((run) => (metricOf(run) === run.metric ? run.bagOfWords : null)));

function baselines(runs, y) {
  const line = (level, kind) => svg("line", { x1: BOX.left, x2: BOX.right, y1: y(level), y2: y(level), class: `level ${kind}` });
  return [...chancesOf(runs).map((level) => line(level, "chance")), ...bagsOf(runs).map((level) => line(level, "bag"))];
}

// Shows a layer's values in a box that floats above or below the chart, so that nothing else moves.
function showReading(runs, depth, plot) {
  const line = (run) => {
    const { readings } = curveOf(run);
    const layer = Math.min(readings.length - 1, Math.round(depth * readings.length));
    return html("div", {}, sample(run), runs.length > 1 ? `${run.name}, ` : "", readings[layer], bagsOf(runs).length > 1 ? run.bagReading : "");
  };
  const box = field("reading");
  box.replaceChildren(...runs.map(line));
  box.hidden = false;
  const { left, top, bottom } = plot.getBoundingClientRect();
  const { clientWidth, clientHeight } = document.documentElement;
  const fitsBelow = bottom + box.offsetHeight <= clientHeight;
  box.style.left = `${Math.max(0, Math.min(left, clientWidth - box.offsetWidth))}px`;
  box.style.top = `${Math.max(0, fitsBelow ? bottom : top - box.offsetHeight)}px`;
}

function hideReading() {
  field("reading").hidden = true;
  for (const cursor of document.querySelectorAll(".cursor")) cursor.setAttribute("visibility", "hidden");
}

function chart(heading, runs) {
  const counts = distinct(runs.map((run) => curveOf(run).values.length));
  const layers = counts.length === 1 ? counts[0] : null;
  const scores = runs.flatMap((run) => [curveOf(run).values, ...(curveOf(run).band ?? [])].flat());
  const levels = [...chancesOf(runs), ...bagsOf(runs)];
  const lowest = Math.min(0.5, ...levels.map((level) => level - 0.01), ...distinct(scores));
  const floor = Math.max(-0.5, Math.floor(10 * lowest) / 10);
  const x = (depth) => BOX.left + depth * (BOX.right - BOX.left);
  const y = (value) => BOX.bottom - ((Math.max(value, floor) - floor) / (1 - floor)) * (BOX.bottom - BOX.top);
  const cursor = svg("line", { y1: BOX.top, y2: BOX.bottom, class: "level cursor", visibility: "hidden" });
  const drawn = runs.map((run) => shapes(run, x, y));
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${BOX.width} ${BOX.height}`, role: "img", tabindex: 0, "aria-label": heading },
    ...frame(x, y, floor, layers),
    ...baselines(runs, y),
    ...drawn,
    cursor,
  );
  const titles = new Set(runs.map((run) => curveOf(run).title));
  const remarks = (run) => [titles.size > 1 && curveOf(run).title, ...run.remarks].filter(Boolean).join("; ");
  const legend = runs.map((run) =>
    html("li", {}, html("button", { type: "button" }, sample(run), run.name), run.hasCaveat ? "\u00a0†" : "", html("small", {}, remarks(run) && ` (${remarks(run)})`)),
  );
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
    const most = Math.max(...counts);
    depth = Math.max(0, Math.min(most - 1, Math.round(at * most))) / most;
    hideReading();
    for (const name of ["x1", "x2"]) cursor.setAttribute(name, x(depth));
    cursor.setAttribute("visibility", "visible");
    showReading(runs, depth, plot);
  }
  for (const kind of ["pointerdown", "pointermove"]) {
    plot.addEventListener(kind, (event) => {
      const inside = new DOMPoint(event.clientX, event.clientY).matrixTransform(plot.getScreenCTM().inverse());
      point((inside.x - BOX.left) / (BOX.right - BOX.left));
    });
  }
  plot.addEventListener("keydown", (event) => {
    const way = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (way) point(depth + way / Math.max(...counts));
  });
  plot.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && hideReading());
  // A tap on another chart has shown that one's values before this one loses the focus.
  plot.addEventListener("blur", () => cursor.getAttribute("visibility") === "visible" && hideReading());
  return html("figure", {}, html("h3", {}, heading, html("small", {}, ` ${[...titles].join(" or ")}`)), plot, html("ul", {}, ...legend));
}

function draw() {
  hideReading();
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
document.addEventListener("scroll", hideReading);
draw();
