"use strict";
// Names are the user's text, so they only ever enter the page as text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const BOX = { width: 360, height: 230, left: 34, right: 350, top: 8, bottom: 194 };
const DASHES = ["", "7 3", "2 3", "9 3 2 3", "4 6", "14 4"];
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

function pen(run) {
  const model = data.models.findIndex((each) => each.name === run.model);
  const colour = data.models[model].colour;
  // Where the colours begin again, the dashes tell the models apart.
  const round = data.models.slice(0, model).filter((each) => each.colour === colour).length;
  const dashes = DASHES[(run.place + round) % DASHES.length];
  return { stroke: colour, "stroke-dasharray": dashes, "stroke-width": 2, fill: "none" };
}

function frame(x, y, floor) {
  const parts = [];
  for (let tenth = Math.round(floor * 10); tenth <= 10; tenth++) {
    const at = y(tenth / 10);
    parts.push(svg("line", { x1: BOX.left, x2: BOX.right, y1: at, y2: at, stroke: "#e6e6e6" }));
    parts.push(svg("text", { x: BOX.left - 6, y: at + 4, "text-anchor": "end" }, (tenth / 10).toFixed(1)));
  }
  for (const depth of [0, 0.25, 0.5, 0.75, 1]) {
    parts.push(svg("text", { x: x(depth), y: BOX.bottom + 15, "text-anchor": "middle" }, `${depth}`));
  }
  parts.push(svg("text", { x: x(0.5), y: BOX.height - 5, "text-anchor": "middle" }, "Depth"));
  return parts;
}

function shapes(run, metric, x, y) {
  const values = run.values[metric];
  const place = (layer, value) => `${x(layer / values.length)},${y(value)}`;
  const step = (value, layer) =>
    value === null ? "" : `${values[layer - 1] == null ? "M" : "L"}${place(layer, value)}`;
  const parts = [svg("path", { class: "curve", d: values.map(step).join(""), ...pen(run) })];
  if (field("bands").checked && run.bands[metric]) {
    const edge = (end) => run.bands[metric].flatMap((ends, layer) => (ends ? [place(layer, ends[end])] : []));
    const points = [...edge(0), ...edge(1).reverse()].join(" ");
    parts.unshift(svg("polygon", { class: "band", points, fill: pen(run).stroke, opacity: 0.13 }));
  }
  if (metric === "accuracy" && run.chance !== null) {
    const at = y(run.chance);
    parts.unshift(svg("line", { x1: BOX.left, x2: BOX.right, y1: at, y2: at, stroke: "#999" }));
  }
  return parts;
}

function reading(run, metric, depth) {
  const values = run.values[metric];
  const layer = Math.min(values.length - 1, Math.round(depth * values.length));
  const ends = run.bands[metric]?.[layer];
  const interval = ends ? ` (${ends[0].toFixed(3)} to ${ends[1].toFixed(3)})` : "";
  const points = run.points[layer].map((name) => `, ${name.replace("_", " ")}`).join("");
  return `layer ${layer}: ${values[layer]?.toFixed(3) ?? "undefined"}${interval}${points}`;
}

function chart(dataset, runs, metric, floor) {
  const x = (depth) => BOX.left + depth * (BOX.right - BOX.left);
  const y = (value) => BOX.bottom - ((value - floor) / (1 - floor)) * (BOX.bottom - BOX.top);
  const cursor = svg("line", { y1: BOX.top, y2: BOX.bottom, stroke: "#555", visibility: "hidden" });
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${BOX.width} ${BOX.height}`, role: "img", tabindex: 0, "aria-label": dataset },
    ...frame(x, y, floor),
    ...runs.flatMap((run) => shapes(run, metric, x, y)),
    cursor,
  );
  const readings = runs.map(() => html("span", {}));
  const sample = (run) => svg("svg", {}, svg("path", { d: "M0,5H28", ...pen(run) }));
  const legend = runs.map((run, place) => html("li", {}, sample(run), run.name, readings[place]));

  let depth = 0;
  function point(at) {
    depth = Math.max(0, Math.min(1, at));
    for (const name of ["x1", "x2"]) cursor.setAttribute(name, x(depth));
    cursor.setAttribute("visibility", "visible");
    runs.forEach((run, place) => (readings[place].textContent = reading(run, metric, depth)));
  }
  plot.addEventListener("pointermove", (event) => {
    const inside = new DOMPoint(event.clientX, event.clientY).matrixTransform(plot.getScreenCTM().inverse());
    point((inside.x - BOX.left) / (BOX.right - BOX.left));
  });
  plot.addEventListener("keydown", (event) => {
    const way = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (way) point(depth + way / Math.max(...runs.map((run) => run.points.length)));
  });
  return html("figure", {}, html("h3", {}, dataset), plot, html("ul", {}, ...legend));
}

function draw() {
  const metric = field("metric").value;
  const models = ticked("models", data.models.map((each) => each.name));
  const datasets = ticked("datasets", data.datasets);
  const runs = data.runs.filter(
    (run) => models.includes(run.model) && datasets.includes(run.dataset) && (field("variants").checked || !run.place),
  );
  const lowest = (run) => Math.min(...[run.values[metric], ...(run.bands[metric] ?? [])].flat().filter((v) => v !== null));
  const floor = Math.floor(10 * Math.min(0.5, ...runs.map(lowest))) / 10;
  const charts = datasets
    .map((dataset) => [dataset, runs.filter((run) => run.dataset === dataset)])
    .filter(([, own]) => own.length)
    .map(([dataset, own]) => chart(dataset, own, metric, floor));
  field("charts").replaceChildren(...(charts.length ? charts : [html("p", {}, "No run has these models and datasets.")]));
}

for (const button of document.querySelectorAll("fieldset button")) {
  button.addEventListener("click", () => {
    for (const box of button.parentElement.querySelectorAll("input")) box.checked = button.value === "all";
    draw();
  });
}
document.querySelector("form").addEventListener("change", draw);
draw();
