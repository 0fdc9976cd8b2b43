// Draws a plan. What comes from the model only ever goes into textContent or onto a canvas.
"use strict";

/**
 * @typedef {[number, number, number, number, number, number, number, number[]]} Op
 *   Its layer, name, op, type, note and devices as texts, the bytes that it moves, and its operands.
 * @typedef {[string, number, number, boolean, number]} Span
 *   Its activity, start and end, whether it runs beside the kernels, and its name as a text.
 * @typedef {{device: string, spans: Span[], memory?: [number, number][], peak?: number}} Lane
 * @typedef {{time: number, lanes: Lane[]}} Call
 * @typedef {{path: string, label: string, isLayer: boolean, ops: Op[], bytes: number,
 *   devices: Set<string>, sources: Set<Box>, row: number, x: number}} Box
 */

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @type {{summary: string, devices: string[], passes: [string, Op[]][], predicted: Call,
 *   measured: ?Call, texts: string[]}} */
const plan = JSON.parse(byId("plan").textContent ?? "");
const COLOURS = ["#3b7dd8", "#e8882b", "#3aa26b", "#b45fc9", "#d8504a", "#2aa7b5", "#a58b2a", "#7a7fe0"];
/** @type {Record<string, string>} */
const ACTIVITIES = { compute: "#4a6785", transfer: "#e0457b", waiting: "#d5d9e0" };
const BOX = { width: 170, height: 34, gap: 14, margin: 150 };

/** @param {string} device */
const colour = (device) => COLOURS[plan.devices.indexOf(device.replace(":", "")) % COLOURS.length] ?? "#aab";

/** @param {number} value @param {number} step @param {string[]} units */
function scaled(value, step, units) {
  const power = Math.min(units.length - 1, Math.max(0, Math.floor(Math.log(value) / Math.log(step))));
  return `${Number((value / step ** power).toPrecision(3))} ${units[power]}`;
}
/** @param {number} bytes */
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
/** @param {number} seconds */
const duration = (seconds) => scaled(seconds * 1e6, 1000, ["µs", "ms", "s"]);

/** @param {Element} parent @param {string} tag @param {Record<string, string | number>} attributes */
function add(parent, tag, attributes, text = "") {
  const isSvg = tag === "svg" || parent instanceof SVGElement;
  const element = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, String(value)));
  element.textContent = text;
  return parent.appendChild(element);
}

/** @param {string} id @param {[string, string][]} entries */
function legend(id, entries) {
  for (const [name, fill] of entries) {
    add(byId(id), "span", { class: "key", style: `background: ${fill}` });
    add(byId(id), "span", {}, name);
  }
}

let pass = 2;
/** @type {Set<string>} */
const unfolded = new Set();

/** The boxes in order: each a folded layer, or an op of an unfolded one. @param {Op[]} ops */
function boxesOf(ops) {
  /** @type {Map<string, Box>} */
  const boxes = new Map();
  /** @type {Box[]} */
  const owners = [];
  for (const op of ops) {
    const parts = plan.texts[op[0]].split(".").filter(Boolean);
    const depth = parts.findIndex((_, at) => !unfolded.has(parts.slice(0, at + 1).join(".")));
    const isLayer = depth >= 0;
    const path = parts.slice(0, isLayer ? depth + 1 : undefined).join(".");
    const label = isLayer ? parts[depth] : op[6] ? plan.texts[op[2]] : (plan.texts[op[1]].split(/[./]/).pop() ?? "");
    const key = isLayer ? path : `${path} ${op[1]} ${op[6] && op[2]}`;
    const box = boxes.get(key) ??
      { path, label, isLayer, ops: [], bytes: 0, devices: new Set(), sources: new Set(), row: 0, x: 0 };
    boxes.set(key, box);
    box.ops.push(op);
    box.bytes += op[6];
    if (!op[6] || !isLayer) plan.texts[op[5]].split(" ").filter(Boolean).forEach((device) => box.devices.add(device));
    op[7].forEach((input) => owners[input] !== box && box.sources.add(owners[input]));
    owners.push(box);
  }
  return inRows([...boxes.values()]);
}

/** Puts each box below its sources, and one without any just above its first reader. @param {Box[]} boxes */
function inRows(boxes) {
  const placed = new Set();
  /** @param {Box} box */
  const place = (box) => {
    placed.add(box);
    const sources = [...box.sources].filter((source) => placed.has(source));
    box.row = sources.reduce((row, source) => Math.max(row, source.row + 1), 0);
  };
  // A layer starts with its weights, so it is ordered by its last op.
  const all = new Map(plan.passes[pass][1].map((op, at) => [op, at]));
  /** @param {Box} box */
  const last = (box) => all.get(box.ops[box.ops.length - 1]) ?? 0;
  boxes.sort((a, b) => last(a) - last(b)).forEach(place);
  for (const box of boxes.filter((other) => other.sources.size === 0)) {
    const readers = boxes.filter((other) => other.sources.has(box));
    box.row = readers.length ? readers.reduce((row, reader) => Math.min(row, reader.row - 1), Infinity) : 0;
  }
  const rows = [...new Set(boxes.map((box) => box.row))].sort((a, b) => a - b);
  const counts = rows.map(() => 0);
  for (const box of boxes) {
    box.row = rows.indexOf(box.row);
    box.x = BOX.margin + counts[box.row]++ * (BOX.width + BOX.gap);
  }
  return boxes;
}

/** @param {Element} svg @param {Box} box @param {number} y */
function drawBox(svg, box, y) {
  const group = add(svg, "g", { transform: `translate(${box.x} ${y})`, "data-path": box.path });
  const [op] = box.ops;
  const details = box.isLayer ? [box.path] : [1, 2, 3, 4].map((at) => plan.texts[/** @type {number} */ (op[at])]);
  add(group, "title", {}, [...details, [...box.devices].join(" ")].join("\n"));
  const devices = box.devices.size ? [...box.devices].slice(0, 16) : [""];
  const width = BOX.width / devices.length;
  devices.forEach((device, at) =>
    add(group, "rect", { x: at * width, width, height: BOX.height, fill: colour(device), "fill-opacity": 0.35 }));
  const border = box.bytes ? { stroke: ACTIVITIES.transfer, "stroke-width": Math.max(1, Math.log2(box.bytes) / 4 - 2) } : {};
  add(group, "rect", { width: BOX.width, height: BOX.height, rx: 3, fill: "none", stroke: "#8892a0", ...border });
  /** @param {string} text */
  const cut = (text) => (text.length > 25 ? `${text.slice(0, 24)}…` : text);
  add(group, "text", { x: 6, y: 14, "font-weight": 600 }, cut((box.isLayer ? "▸ " : "") + box.label));
  const below = box.isLayer ? `${box.ops.length} ops` : plan.texts[op[3]].replace(/[^[\], ]+=/g, "");
  add(group, "text", { x: 6, y: 28, "font-size": 11 }, cut(box.bytes ? `⇄ ${size(box.bytes)}, ${below}` : below));
  if (box.isLayer) toggles(group, box.path);
}

/** @param {Element} element @param {string} path */
function toggles(element, path) {
  const toggle = () => (unfolded.delete(path) || unfolded.add(path), drawGraph());
  element.setAttribute("tabindex", "0");
  element.addEventListener("click", toggle);
  element.addEventListener("keydown", (event) => /** @type {KeyboardEvent} */ (event).key === "Enter" && toggle());
}

function drawGraph() {
  [...byId("passes").children].forEach((button, at) => button.setAttribute("aria-pressed", String(at === pass)));
  const [boxes, scrolled] = [boxesOf(plan.passes[pass][1]), byId("graph").scrollTop];
  /** @param {Box} box */
  const top = (box) => 4 + box.row * (BOX.height + BOX.gap);
  const width = boxes.reduce((all, box) => Math.max(all, box.x + BOX.width + 40), 0);
  byId("graph").replaceChildren();
  const svg = add(byId("graph"), "svg", { width, height: boxes.reduce((all, box) => Math.max(all, top(box) + 44), 0) });
  for (const box of boxes) {
    for (const source of box.sources) {
      const [x0, y0, x1, y1] = [source.x + BOX.width / 2, top(source) + BOX.height, box.x + BOX.width / 2, top(box)];
      const bend = box.row === source.row + 1 ? 0 : BOX.width * 0.8;
      const d = `M${x0} ${y0} C${x0 + bend} ${y0 + 8} ${x1 + bend} ${y1 - 8} ${x1} ${y1}`;
      add(svg, "path", { d, fill: "none", stroke: "#8892a0", "stroke-opacity": bend ? 0.3 : 1 });
    }
  }
  boxes.forEach((box) => drawBox(svg, box, top(box)));
  let lowest = 0;
  const shown = [...unfolded].map((path) => ({ path, inside: boxes.filter((box) =>
    box.path.startsWith(`${path}.`) || (box.path === path && !box.isLayer)) })).filter((layer) => layer.inside.length);
  const handles = shown.map(({ path, inside }) => ({ path, y: inside.reduce((y, box) => Math.min(y, top(box)), Infinity) }));
  for (const { path, y } of handles.sort((a, b) => a.y - b.y || a.path.length - b.path.length)) {
    lowest = Math.max(lowest + 15, y + 14);
    const handle = add(svg, "g", { "data-open": path });
    add(handle, "text", { x: 2, y: lowest, fill: "#3b5f95" }, `▾ ${path.length > 20 ? "…" : ""}${path.slice(-20)}`);
    toggles(handle, path);
  }
  byId("graph").scrollTop = scrolled;
}

/** Unfolds layer by layer, while the graph stays small. */
function unfoldSome() {
  for (let boxes = boxesOf(plan.passes[pass][1]); ; boxes = boxesOf(plan.passes[pass][1])) {
    const largest = boxes.filter((box) => box.isLayer).sort((a, b) => b.ops.length - a.ops.length)[0];
    if (!largest || largest.ops.length < plan.passes[pass][1].length / 5) return;
    unfolded.add(largest.path);
    if (boxesOf(plan.passes[pass][1]).length > 150) return void unfolded.delete(largest.path);
  }
}

const LEFT = 170;
const whole = Math.max(plan.predicted.time, plan.measured?.time ?? 0, 1e-9);
let view = [0, whole];
const lanes = [plan.predicted, plan.measured].flatMap((call, at) =>
  (call?.lanes ?? []).map((lane) => ({ ...lane, label: `${lane.device} ${at ? "measured" : "predicted"}` })));

/** A cleared canvas with a time axis, and where a time lies on it. @param {string} id @param {number} height */
function chart(id, height) {
  const canvas = /** @type {HTMLCanvasElement} */ (byId(id));
  const [width, ratio] = [canvas.clientWidth, window.devicePixelRatio];
  [canvas.width, canvas.height, canvas.style.height] = [width * ratio, (height + 20) * ratio, `${height + 20}px`];
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.scale(ratio, ratio);
  pen.font = "11px system-ui, sans-serif";
  /** @param {number} time */
  const x = (time) => LEFT + Math.min(1, Math.max(0, (time - view[0]) / (view[1] - view[0]))) * (width - LEFT);
  for (let tick = 0; tick <= 4; tick++) {
    const time = view[0] + ((view[1] - view[0]) * tick) / 4;
    pen.textAlign = tick === 4 ? "right" : "center";
    pen.fillText(time ? duration(time) : "0", x(time), height + 14);
  }
  pen.textAlign = "left";
  return { pen, x };
}

function drawTimeline() {
  const { pen, x } = chart("timeline", lanes.length * 28);
  lanes.forEach((lane, row) => {
    pen.fillStyle = "#1c2430";
    pen.fillText(lane.label, 0, row * 28 + 13, LEFT - 8);
    for (const [activity, start, end, isBeside] of lane.spans) {
      pen.fillStyle = ACTIVITIES[activity] ?? "#000";
      // Whole pixels, or thousands of slivers would blur into grey.
      const [from, to] = [Math.round(x(start)), Math.round(x(end))];
      pen.fillRect(from, row * 28 + (isBeside ? 19 : 0), to - from, isBeside ? 5 : 18);
    }
  });
}

function drawMemory() {
  const [height, all] = [Math.max(140, plan.predicted.lanes.length * 15 + 20), plan.predicted.lanes];
  const [{ pen, x }, most] = [chart("memory", height), Math.max(1, ...all.map((lane) => lane.peak ?? 0))];
  pen.strokeStyle = "#dde1e7";
  pen.strokeRect(LEFT, 1, x(view[1]) - LEFT - 1, height - 1);
  pen.fillText(`0 to ${size(most)}`, 0, height);
  all.forEach((lane, row) => {
    pen.strokeStyle = pen.fillStyle = colour(lane.device);
    pen.fillText(`${lane.device}, peak ${size(lane.peak ?? 0)}`, 0, 12 + row * 15, LEFT - 8);
    pen.beginPath();
    (lane.memory ?? []).forEach(([time, bytes], at, steps) => {
      const y = height - ((height - 4) * bytes) / most;
      pen.lineTo(x(at ? time : 0), y);
      pen.lineTo(x(steps[at + 1]?.[0] ?? plan.predicted.time), y);
    });
    pen.stroke();
  });
}

const drawCharts = () => (drawTimeline(), drawMemory());
/** @param {MouseEvent} event */
const timeAt = (event) => view[0] + (Math.max(0, event.offsetX - LEFT) / (byId("timeline").clientWidth - LEFT)) * (view[1] - view[0]);
byId("timeline").addEventListener("mousemove", (event) => {
  const [time, isBeside] = [timeAt(event), event.offsetY % 28 > 18];
  const span = lanes[Math.floor(event.offsetY / 28)]?.spans.find((own) => own[3] === isBeside && own[1] <= time && time < own[2]);
  if (span) byId("under").textContent = `${span[0]}, ${duration(span[2] - span[1])}: ${plan.texts[span[4]]}`;
});
byId("timeline").addEventListener("wheel", (event) => {
  event.preventDefault();
  const [time, factor] = [timeAt(event), event.deltaY > 0 ? 1.3 : 1 / 1.3];
  view = [Math.max(0, time - (time - view[0]) * factor), Math.min(whole, time + (view[1] - time) * factor)];
  drawCharts();
});
byId("timeline").addEventListener("dblclick", () => ((view = [0, whole]), drawCharts()));
window.addEventListener("resize", drawCharts);

byId("summary").textContent = plan.summary;
legend("activities", Object.entries(ACTIVITIES));
legend("devices", plan.devices.slice(0, COLOURS.length).map((device) => [device, colour(device)]));
plan.passes.forEach(([name], at) =>
  add(byId("passes"), "button", {}, name).addEventListener("click", () => ((pass = at), unfoldSome(), drawGraph())));
unfoldSome();
drawGraph();
drawCharts();
