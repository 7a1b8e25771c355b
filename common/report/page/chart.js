// Elements, numbers, scales and the tooltip. Text reaches the page only as text nodes.

const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const whole = (number) => Math.round(number).toLocaleString("en-US");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const rounded = (number, digits) => String(Number(number.toPrecision(digits)));
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const shortened = (text, length) =>
  text.length > length ? `${text.slice(0, Math.max(length - 1, 0))}…` : text;

function duration(seconds) {
  if (Math.abs(seconds) < 0.9995) return `${rounded(seconds * 1000, 3)} ms`;
  if (seconds < 120) return `${rounded(seconds, 3)} s`;
  return seconds < 7200 ? `${rounded(seconds / 60, 3)} min` : `${rounded(seconds / 3600, 3)} h`;
}

// Seconds since the start, to the given resolution: as a clock once the run is long.
function moment(seconds, resolution, runSeconds) {
  const decimals = clamp(Math.ceil(-Math.log10(resolution) - 1e-9), 0, 6);
  const [integer, fraction] = seconds.toFixed(decimals).split(".");
  const rest = fraction ? `.${fraction}` : "";
  if (runSeconds < 120 || seconds < 0) return `${integer}${rest} s`;
  const two = (number) => String(Math.floor(number) % 60).padStart(2, "0");
  const minutes = runSeconds < 3600 ? Math.floor(integer / 60)
    : `${Math.floor(integer / 3600)}:${two(integer / 60)}`;
  return `${minutes}:${two(integer)}${rest}`;
}

function scale(low, high, start, end) {
  const span = high - low || 1;
  const place = (value) => start + ((value - low) / span) * (end - start);
  const invert = (pixel) => low + ((pixel - start) / (end - start)) * span;
  return Object.assign(place, { low, high, start, end, invert });
}

function roundStride(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least * 0.999);
}

function clockStride(least) {
  if (least <= 10) return roundStride(least);
  const strides = [15, 30, 60, 120, 300, 600, 900, 1800];
  return strides.find((stride) => stride >= least) ?? 3600 * Math.ceil(roundStride(least / 3600));
}

const wholeStride = (least) => roundStride(Math.max(least, 1));

function ticks(axis, pixelsApart, pickStride) {
  const room = Math.max(Math.abs(axis.end - axis.start) / pixelsApart, 1);
  const stride = pickStride((axis.high - axis.low || 1) / room);
  const first = Math.ceil(axis.low / stride);
  const length = Math.floor(axis.high / stride) - first + 1;
  return { stride, values: Array.from({ length }, (_, i) => (first + i) * stride + 0) };
}

const rule = (kind, x1, y1, x2, y2) => svg("line", { class: kind, x1, y1, x2, y2 });
const label = (text, x, y, anchor = "start", kind = "") =>
  svg("text", { x, y, "text-anchor": anchor, class: kind }, text);
const trace = (points, x, y) =>
  `M${points.map(([a, b]) => `${x(a).toFixed(1)},${y(b).toFixed(1)}`).join("L")}h0`;

// The index of the last item that is not beyond the value, or -1.
function lastUpTo(items, value, key = (item) => item[0]) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (key(items[middle]) > value) high = middle;
    else low = middle + 1;
  }
  return low - 1;
}

function nearest(items, value, key = (item) => item[0]) {
  const index = lastUpTo(items, value, key);
  const [before, after] = [items[index], items[index + 1]];
  if (!before || !after) return before ?? after;
  return value - key(before) <= key(after) - value ? before : after;
}

// Each entry is a colour of page.css and its meaning.
function legend(id, entries) {
  byId(id).replaceChildren(...entries.map(([colour, text]) =>
    html("li", {}, html("i", { style: `background: var(--${colour})` }), text)));
}

function pointerIn(node, event) {
  const box = node.getBoundingClientRect();
  return [event.clientX - box.left, event.clientY - box.top];
}

// Shows what describe(x, y) says of the place under the pointer.
function explain(node, describe) {
  const tip = byId("tip");
  node.addEventListener("pointerleave", () => (tip.hidden = true));
  node.addEventListener("pointermove", (event) => {
    tip.textContent = describe(...pointerIn(node, event)) || "";
    tip.hidden = !tip.textContent;
    const below = event.clientY + 16 + tip.offsetHeight < innerHeight;
    tip.style.left = `${clamp(event.clientX + 12, 0, innerWidth - 400)}px`;
    tip.style.top = `${event.clientY + (below ? 16 : -8 - tip.offsetHeight)}px`;
  });
}
