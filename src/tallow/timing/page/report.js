"use strict";
// Names come from strangers' files, so they only ever reach the page as text.
const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);

const PHASE_COLOURS = {
  load: "#b9a3d8", plan: "#9d8ae0", tune: "#c97b9e", compile: "#ee8877", "cache load": "#f2b5a8", bind: "#d9a0d0",
  pack: "#c9a57f", allocation: "#b7cf74", dispatch: "#b4c3d1", upload: "#7fd0c0", "queue wait": "#f3c65f",
  kernels: "#6fa8e6", "host steps": "#f09a4d", readback: "#7cc788", profiling: "#a3a9b0",
  unaccounted: "#c9cdd2", call: "#a9c9ee",
};
const STEP_COLOURS = ["#6fa8e6", "#5fc4b0", "#b49be3", "#e79bbf", "#a9c96b", "#7fcbe8", "#d6b078", "#9aa7b8"];

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function keyed(tag, colour, text) {
  const made = element(tag, text), swatch = element("span", "", "swatch");
  swatch.style.background = colour;
  made.prepend(swatch);
  return made;
}

function duration(seconds) {
  const [unit, size] = [["s", 1], ["ms", 1e-3], ["\u00b5s", 1e-6]].find(([, size]) => seconds >= 0.9995 * size) ?? ["ns", 1e-9];
  const count = seconds / size;
  return `${count >= 99.95 || unit === "ns" ? count.toFixed(0) : count.toPrecision(3)} ${unit}`;
}

const percent = (share, digits = 0) => (Number.isFinite(share) ? `${(100 * share).toFixed(digits)}%` : "");

// The summary

document.title = `tallow: ${report.title}`;
byId("title").textContent = report.title;
byId("wall").textContent = duration(report.wall);
if (report.load !== null) byId("load").textContent = `loading it took ${duration(report.load)} before that`;
for (const [phase, seconds] of Object.entries(report.phases).filter(([, seconds]) => seconds > 0)) {
  const part = element("div"), text = `${phase} ${duration(seconds)}`;
  part.style.cssText = `flex: ${seconds / report.wall}; background: ${PHASE_COLOURS[phase]}`;
  part.title = `${text}, ${percent(seconds / report.wall, 1)}`;
  byId("phases").append(part);
  byId("legend").append(keyed("span", PHASE_COLOURS[phase], text));
}
byId("findings").append(...report.findings.map((finding) => element("li", finding)));
byId("notes").textContent = report.notes.join(" ");

const algorithmSeconds = new Map();
report.steps.forEach((step, number) => {
  const peaks = report.peaks[step.device];
  Object.assign(step, { number, ofFlops: step.gflops / peaks?.gflops, ofBytes: step.gbytes / peaks?.gbytes });
  algorithmSeconds.set(step.algorithm, (algorithmSeconds.get(step.algorithm) ?? 0) + step.seconds);
});
const algorithms = [...algorithmSeconds].sort((a, b) => b[1] - a[1]).map(([name]) => name);
const stepSeconds = report.steps.reduce((sum, step) => sum + step.seconds, 0);
for (const step of report.steps) {
  const rank = Math.min(algorithms.indexOf(step.algorithm), STEP_COLOURS.length - 1);
  step.colour = step.on_host ? PHASE_COLOURS["host steps"] : STEP_COLOURS[rank];
}
for (const name of algorithms) {
  const { colour } = report.steps.find((step) => step.algorithm === name);
  byId("algorithms").append(keyed("span", colour, `${name} ${duration(algorithmSeconds.get(name))}`));
}

// The timeline. Its times are nanoseconds.

const GUTTER = 76, AXIS = 20, ROW = 20, GAP = 14, NARROWEST_VIEW = 200;
const canvas = byId("timeline"), pen = canvas.getContext("2d"), tip = byId("tip");
const wall = Math.max(report.wall * 1e9, NARROWEST_VIEW), view = { begin: 0, size: wall };
const lanes = report.lanes.map((name) => ({ name, rows: [[]] }));
const bars = report.bars.map(([lane, row, begin, end, phase, label, note, step]) => {
  const { words, steps } = report;
  const bar = { begin, end, label: words[label], note: words[note], step: steps[step] };
  bar.colour = bar.step?.colour ?? PHASE_COLOURS[words[phase]];
  (lanes[lane].rows[row] ??= []).push(bar);
  return bar;
});
let height = AXIS, width = 0, drawing = false, picked = null;
for (const lane of lanes) {
  lane.top = height + GAP / 2;
  height += lane.rows.length * ROW + GAP;
}

const xOf = (time) => GUTTER + ((time - view.begin) / view.size) * (width - GUTTER);
const timeOf = (x) => view.begin + ((x - GUTTER) / (width - GUTTER)) * view.size;

function firstEndingAfter(row, time) {
  let low = 0, high = row.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (row[middle].end < time) low = middle + 1;
    else high = middle;
  }
  return low;
}

function drawRow(row, top) {
  // Bars that share a pixel are skipped by bisection, so the cost follows the width and not their number.
  for (let at = firstEndingAfter(row, view.begin); at < row.length && xOf(row[at].begin) <= width; ) {
    const bar = row[at], left = Math.max(xOf(bar.begin), GUTTER), size = Math.min(xOf(bar.end), width) - left;
    pen.globalAlpha = picked && bar.step !== picked ? 0.35 : 1;
    pen.fillStyle = bar.colour;
    pen.fillRect(left, top, size > 3 ? size - 0.75 : Math.max(size, 1), ROW - 2);
    if (size > 36) {
      const room = Math.floor((size - 8) / 6.5), { label } = bar;
      pen.fillStyle = "#14191e";
      pen.fillText(label.length > room ? `${label.slice(0, room - 1)}\u2026` : label, left + 4, top + ROW / 2, size - 8);
    }
    at = Math.max(at + 1, firstEndingAfter(row, timeOf(left + 1)));
  }
  pen.globalAlpha = 1;
}

function drawArrows(colour) {
  const bottom = lanes[report.queue].top;
  let last = -Infinity;
  pen.strokeStyle = pen.fillStyle = colour;
  for (const [lane, made, begin] of report.arrows) {
    const from = xOf(made), to = xOf(begin), top = lanes[lane].top + ROW - 2;
    if (to < GUTTER || from > width || to - last < 8) continue;
    last = to;
    const angle = Math.atan2(bottom - top, to - from);
    pen.beginPath();
    pen.moveTo(Math.max(from, -1e5), top);
    pen.lineTo(Math.min(to, 1e5), bottom);
    pen.stroke();
    pen.beginPath();
    pen.arc(from, top, 2, 0, 2 * Math.PI);
    pen.moveTo(to, bottom);
    for (const side of [-0.45, 0.45]) pen.lineTo(to - 7 * Math.cos(angle + side), bottom - 7 * Math.sin(angle + side));
    pen.fill();
  }
}

function drawAxis(theme) {
  const rough = view.size / ((width - GUTTER) / 110), power = 10 ** Math.floor(Math.log10(rough));
  const tick = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const [unit, size] = view.begin + view.size > 2e6 ? ["ms", 1e6] : ["\u00b5s", 1e3];
  const digits = Math.max(0, Math.ceil(-Math.log10(tick / size) - 1e-9));
  for (let time = Math.ceil(view.begin / tick) * tick; time < view.begin + view.size; time += tick) {
    pen.fillStyle = theme("--rule");
    pen.fillRect(xOf(time), 4, 1, height);
    pen.fillStyle = theme("--faint");
    pen.fillText(`${(time / size).toFixed(digits)} ${unit}`, xOf(time) + 4, AXIS / 2);
  }
}

function draw() {
  drawing = false;
  const style = getComputedStyle(canvas), theme = (name) => style.getPropertyValue(name);
  canvas.style.height = `${height}px`;
  width = Math.max(canvas.clientWidth, 2 * GUTTER);
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font: "12px system-ui, sans-serif", textBaseline: "middle" });
  lanes.forEach((lane, number) => {
    pen.fillStyle = theme(number % 2 ? "--paper" : "--band");
    pen.fillRect(0, lane.top - GAP / 2, width, lane.rows.length * ROW + GAP);
    pen.fillStyle = theme("--ink");
    pen.fillText(lane.name, 6, lane.top + ROW / 2);
  });
  pen.beginPath();
  pen.rect(GUTTER, 0, width, height);
  pen.clip();
  drawAxis(theme);
  for (const lane of lanes) lane.rows.forEach((row, number) => drawRow(row, lane.top + number * ROW));
  drawArrows(theme("--faint"));
  byId("range").textContent = `showing ${duration(view.size / 1e9)}`;
}

function show(begin, size) {
  view.size = Math.min(Math.max(size, NARROWEST_VIEW), wall);
  view.begin = Math.min(Math.max(begin, 0), wall - view.size);
  if (!drawing) requestAnimationFrame(draw);
  drawing = true;
}

function zoom(factor, around = view.begin + view.size / 2) {
  const size = Math.min(Math.max(view.size * factor, NARROWEST_VIEW), wall);
  show(around - ((around - view.begin) * size) / view.size, size);
}

const fit = (bar, margin) => show(bar.begin - margin * (bar.end - bar.begin), (1 + 2 * margin) * (bar.end - bar.begin));

function barAt({ offsetX: x, offsetY: y }) {
  const lane = lanes.findLast((lane) => lane.top <= y), row = lane?.rows[Math.floor((y - lane.top) / ROW)];
  if (!row || x < GUTTER) return null;
  const near = [0, 2].map((slack) => [row[firstEndingAfter(row, timeOf(x - slack))], timeOf(x + slack)]);
  return near.find(([bar, latest]) => bar && bar.begin <= latest)?.[0];
}

function describe({ label, begin, end, note, step }) {
  const lines = [label, `${duration((end - begin) / 1e9)}, from ${duration(Math.max(begin, 0) / 1e9)}`, note];
  if (!step) return lines;
  const rate = (value, unit, share) => `${value.toFixed(1)} ${unit}${Number.isFinite(share) ? ` (${percent(share)} of peak)` : ""}`;
  const more = step.origins.length > 8 ? [`and ${step.origins.length - 8} more`] : [];
  const rates = `${rate(step.gflops, "GFLOP/s", step.ofFlops)}, ${rate(step.gbytes, "GB/s", step.ofBytes)}`;
  return [...lines, step.algorithm, rates, ...step.origins.slice(0, 8), ...more, ...step.declined];
}

let grip = null;
canvas.addEventListener("pointerdown", (event) => {
  grip = timeOf(event.offsetX);
  canvas.setPointerCapture(event.pointerId);
});
canvas.addEventListener("lostpointercapture", () => (grip = null));
canvas.addEventListener("pointerleave", () => (tip.hidden = true));
canvas.addEventListener("pointermove", (event) => {
  if (grip !== null) show(view.begin + grip - timeOf(event.offsetX), view.size);
  const bar = grip === null && barAt(event);
  tip.hidden = !bar;
  if (!bar) return;
  tip.replaceChildren(...describe(bar).filter(Boolean).map((line) => element("div", line)));
  tip.style.left = "0";
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24))}px`;
  tip.style.top = `${Math.max(0, Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 4))}px`;
});
canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  const pixels = event.deltaMode ? 16 : 1;
  if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) show(timeOf(GUTTER + event.deltaX * pixels), view.size);
  else zoom(Math.exp((event.deltaY * pixels) / 400), timeOf(Math.max(event.offsetX, GUTTER)));
}, { passive: false });
canvas.addEventListener("dblclick", (event) => (barAt(event) ? fit(barAt(event), 0.1) : show(0, wall)));
canvas.addEventListener("keydown", ({ key }) => {
  const move = { ArrowLeft: -0.2, ArrowRight: 0.2 }[key], factor = { "+": 0.5, "=": 0.5, "-": 2 }[key];
  if (move) show(view.begin + move * view.size, view.size);
  if (factor) zoom(factor);
});
byId("zoom-in").addEventListener("click", () => zoom(0.5));
byId("zoom-out").addEventListener("click", () => zoom(2));
byId("reset").addEventListener("click", () => {
  picked = null;
  show(0, wall);
});
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
draw();

// The table

const MOST_ROWS = 500;
const COLUMNS = [  // A heading, the value to sort by, and for numbers how to write it.
  ["#", (step) => step.number, String],
  ["for", (step) => step.asker],
  ["ops", (step) => step.ops],
  ["algorithm", (step) => step.algorithm],
  ["calls", (step) => step.calls, String],
  ["time", (step) => step.seconds, duration],
  ["share", (step) => step.seconds / stepSeconds, (share) => percent(share, 1)],
  ["GFLOP/s", (step) => step.gflops, (rate) => rate.toFixed(1)],
  ["of peak", (step) => step.ofFlops, percent],
  ["GB/s", (step) => step.gbytes, (rate) => rate.toFixed(1)],
  ["of peak", (step) => step.ofBytes, percent],
  ["declined", (step) => step.declined.join("; ")],
];
const order = { column: 5, sign: -1 }, headings = byId("steps").tHead.rows[0];

function stepRow(step) {
  const row = element("tr");
  for (const [heading, value, write] of COLUMNS) {
    const text = write ? write(value(step)) : value(step);
    const cell = heading === "algorithm" ? keyed("td", step.colour, text) : element("td", text, write ? "number" : "");
    if (!write) cell.title = heading === "ops" ? step.origins.join("\n") : text;
    row.append(cell);
  }
  row.addEventListener("click", () => {
    picked = step;
    fit(bars.find((bar) => bar.step === step), 2);
    canvas.scrollIntoView({ block: "nearest" });
  });
  return row;
}

function fillTable() {
  const [, value, isNumber] = COLUMNS[order.column], wanted = byId("filter").value.toLowerCase();
  const collator = new Intl.Collator("en", { numeric: true });
  const compare = isNumber ? (a, b) => (a || 0) - (b || 0) : collator.compare;
  const steps = report.steps
    .filter((step) => [step.asker, step.algorithm, ...step.origins].join(" ").toLowerCase().includes(wanted))
    .sort((a, b) => order.sign * compare(value(a), value(b)));
  byId("steps").tBodies[0].replaceChildren(...steps.slice(0, MOST_ROWS).map(stepRow));
  byId("more").textContent = steps.length > MOST_ROWS ? `${steps.length - MOST_ROWS} more: sort or filter to see them.` : "";
  [...headings.cells].forEach((cell, column) => {
    cell.setAttribute("aria-sort", column !== order.column ? "none" : order.sign > 0 ? "ascending" : "descending");
  });
}

COLUMNS.forEach(([heading, , isNumber], column) => {
  const cell = element("th", "", isNumber ? "number" : "");
  cell.append(element("button", heading));
  cell.addEventListener("click", () => {
    order.sign = column === order.column ? -order.sign : isNumber && column ? -1 : 1;
    order.column = column;
    fillTable();
  });
  headings.append(cell);
});
byId("filter").addEventListener("input", fillTable);
fillTable();
