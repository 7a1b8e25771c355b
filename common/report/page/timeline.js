
// The timeline: rows over one axis of time. A row has a name, a height, a `draw` that returns
// its shapes with y from 0, and a `describe` for the tooltip.

const PARTS = ["detect", "swap", "transfer", "redo"];
const NEAR_PIXELS = 4;
const LETTER_PIXELS = 6.6;
const timeOf = (item) => item.time;

const faultName = (fault) => fault.reason ?? `${fault.do} ${fault.target ?? ""}`.trim();

function describeFault(fault) {
  const lines = [`${faultName(fault)}, step ${whole(fault.step ?? 0)} ${fault.phase ?? ""}`];
  if (fault.end_time) lines.push(`lasted ${duration(fault.end_time - fault.time)}`);
  for (const part of fault.recovery ? [...PARTS, "total"] : [])
    lines.push(`${part}: ${duration(fault.recovery[`${part}_ms`] / 1000)}`);
  return lines.join("\n");
}

const inView = (items, x) => items.filter(({ time }) => time >= x.low && time <= x.high);

function under(items, x, time) {
  const item = nearest(items, time, timeOf);
  return item && Math.abs(x(item.time) - x(time)) <= 2 * NEAR_PIXELS ? item : null;
}

function faultRow(data, faults) {
  const draw = (x) => {
    const shown = inView(faults, x);
    const arrows = shown.map(({ time }) => `M${x(time) - 4.5},6h9l-4.5,10z`);
    const spells = faults.filter((fault) => fault.end_time).map((fault) => {
      const [from, to] = [fault.time, fault.end_time].map((t) => clamp(x(t), x.start, x.end));
      return `M${from},18H${to}v2H${from}z`;
    });
    // Faults that are close together share one label, which names the first.
    const groups = [];
    shown.forEach((fault, i) => {
      if (i && x(fault.time) - x(shown[i - 1].time) < 40) groups.at(-1).push(fault);
      else groups.push([fault]);
    });
    const names = groups.flatMap((group, i) => {
      const left = x(group.at(-1).time) + 8;
      const room = (groups[i + 1] ? x(groups[i + 1][0].time) - 6 : x.end + 18) - left;
      const more = group.length > 1 ? ` +${group.length - 1}` : "";
      const name = shortened(faultName(group[0]), Math.floor(room / LETTER_PIXELS) - more.length);
      return name.length > 3 ? [label(name + more, left, 10, "start", "fault")] : [];
    });
    return [svg("path", { class: "fault", d: arrows.join("") + spells.join("") }), ...names];
  };
  const describe = (x, time) => {
    const fault = under(faults, x, time);
    return fault && describeFault(fault);
  };
  return { name: data.verdict ? "faults" : "interruptions", height: 24, draw, describe };
}

function describeMark({ event, step, steps_lost: lost, tensor, worker }) {
  if (event === "resume") return `resumed after step ${whole(step)}, ${counted(lost, "step")} lost`;
  if (event === "diverged") return `${tensor} on ${worker} diverged at step ${whole(step)}`;
  return `checkpoint of step ${whole(step)}`;
}

// The step at a time. Between points that are not neighbours, it is an estimate.
function stepAt(progress, time) {
  const index = lastUpTo(progress, time);
  const [[from, step], [to, next]] = [progress[index], progress[index + 1] ?? progress[index]];
  const isExact = next <= step + 1;
  return { isExact, step: isExact ? step : step + ((next - step) * (time - from)) / (to - from) };
}

function progressRow({ progress, marks }) {
  const height = 76;
  const draw = (x) => {
    const [first, last] = [lastUpTo(progress, x.low), lastUpTo(progress, x.high)];
    if (last < 0) return [];
    const edge = (time) => [time, stepAt(progress, time).step];
    const stairs = first < 0 ? [] : [edge(x.low)];
    for (let i = first + 1; i <= last; i++) {
      const [[time, step], before] = [progress[i], progress[i - 1]?.[1]];
      if (step <= before + 1) stairs.push([time, before]);
      stairs.push([time, step]);
    }
    stairs.push(edge(x.high));
    const steps = stairs.map(([, step]) => step);
    const y = scale(Math.floor(Math.min(...steps)), Math.ceil(Math.max(...steps)), height - 12, 8);
    const line = trace(stairs, x, y);
    const dots = inView(marks.shown, x).map((mark) => svg("circle", {
      cx: x(mark.time), cy: clamp(y(mark.step), y.end, y.start), r: marks.count > 100 ? 1.5 : 3,
      fill: mark.event === "checkpoint" ? "var(--text)" : "var(--bad)",
    }));
    return [
      svg("path", { class: "area", d: `${line}V${height - 8}H${x(stairs[0][0])}z` }),
      svg("path", { class: "curve", d: line }), ...dots,
      ...[y.low, y.high].map((step) => label(whole(step), x.start - 8, y(step), "end")),
    ];
  };
  const describe = (x, time) => {
    const mark = under(marks.shown, x, time);
    if (mark || lastUpTo(progress, time) < 0) return mark && describeMark(mark);
    const { isExact, step } = stepAt(progress, time);
    return `${isExact ? "" : "about "}step ${whole(step)}`;
  };
  return { name: "step", height, draw, describe };
}

// A lane's states, the worst on top and never too thin to see.
function laneRow(data, name, changes, height) {
  const { states } = data.lanes;
  const endOf = (i) => changes[i + 1]?.[0] ?? data.run.seconds;
  const gap = height > 10 ? 2 : 1;
  const draw = (x) => {
    const paths = states.map(() => "");
    const thinnest = lastUpTo(changes, x.high) - lastUpTo(changes, x.low) > 300 ? 0.5 : 2;
    changes.forEach(([time, state], i) => {
      if (time > x.high || endOf(i) < x.low) return;
      const from = Math.max(x(time), x.start);
      const width = Math.max(Math.min(x(endOf(i)), x.end) - from, thinnest);
      paths[state] += `M${from.toFixed(1)},${gap}h${width.toFixed(1)}V${height - gap}H${from.toFixed(1)}z`;
    });
    return paths.flatMap((d, state) =>
      d && states[state] !== "absent" ? [svg("path", { d, fill: `var(--${states[state]})` })] : []);
  };
  const describe = (x, time) => {
    let worst = lastUpTo(changes, x.invert(x(time) - NEAR_PIXELS));
    for (let i = worst + 1; changes[i]?.[0] <= x.invert(x(time) + NEAR_PIXELS); i++)
      if (worst < 0 || changes[i][1] > changes[worst][1]) worst = i;
    if (worst < 0 || states[changes[worst][1]] === "absent") return name;
    const state = states[changes[worst][1]];
    return `${name}: ${state} for ${duration(endOf(worst) - changes[worst][0])}`;
  };
  return { name, height, draw, describe };
}

function generationRow(data) {
  const lane = laneRow(data, "generation", data.lanes.job, 22);
  const swaps = data.swaps.shown;
  const draw = (x) => [...lane.draw(x), ...swaps.flatMap((swap, i) => {
    const from = Math.max(x(swap.time), x.start);
    const to = Math.min(x(swaps[i + 1]?.time ?? data.run.seconds), x.end);
    const text = String(swap.generation);
    const fits = to - from > text.length * LETTER_PIXELS + 6;
    return fits ? [label(text, (from + to) / 2, 11, "middle", "number")] : [];
  })];
  const describe = (x, time) => {
    const swap = under(swaps, x, time) ?? swaps[lastUpTo(swaps, time, timeOf)];
    const state = lane.describe(x, time).replace("generation: ", "").replace("member", "training");
    return swap && `generation ${swap.generation}: ${swap.reason}\n${state}`;
  };
  return { ...lane, draw, describe };
}

function axisRow(data) {
  const draw = (x) => {
    const { values, stride } = ticks(x, 90, clockStride);
    return values.map((time) => label(moment(time, stride, data.run.seconds), x(time), 11, "middle"));
  };
  return { name: "", height: 22, draw, describe: () => "" };
}

function timelineRows(data, faults) {
  const { processes } = data.lanes;
  const isCrowded = processes.length > 24;
  const lanes = processes.map(({ name, changes }) => {
    const isWorker = name.startsWith("worker-");
    return { ...laneRow(data, name, changes, isCrowded ? 10 : 18), isWorker, isSmall: isCrowded };
  });
  const axis = axisRow(data);
  const rows = [axis, ...(faults.length ? [faultRow(data, faults)] : []), progressRow(data)];
  return [...rows, generationRow(data), ...lanes, ...(isCrowded ? [axis] : [])];
}

// The end of a name is what tells workers apart.
function rowLabel(row, room) {
  const letters = Math.floor(room / LETTER_PIXELS) - 3;
  const name = row.name.length > letters ? `…${row.name.slice(1 - letters)}` : row.name;
  const text = label(name, row.isWorker ? 12 : 0, row.height / 2, "start", row.isWorker ? "" : "strong");
  if (row.isSmall) text.style.fontSize = "9px";
  return text;
}

function zoomByDragging(picture, x, height, zoom) {
  const selection = svg("rect", { class: "selection", height, width: 0 });
  picture.append(selection);
  const pixel = (event) => clamp(pointerIn(picture, event)[0], x.start, x.end);
  let anchor = null;
  const range = (event) => [anchor, pixel(event)].sort((a, b) => a - b);
  picture.onpointerdown = (event) => {
    anchor = pixel(event);
    picture.setPointerCapture(event.pointerId);
  };
  picture.onpointermove = (event) => {
    if (anchor === null) return;
    const [from, to] = range(event);
    fill(selection, { x: from, width: to - from }, []);
  };
  picture.onpointerup = picture.onpointercancel = (event) => {
    const [from, to] = anchor === null || event.type === "pointercancel" ? [0, 0] : range(event);
    anchor = null;
    selection.setAttribute("width", 0);
    if (to - from > NEAR_PIXELS) zoom(x.invert(from), x.invert(to));
  };
}

// Draws the part of the run between two times.
function drawTimeline(data, from, to, zoom) {
  const faults = data.faults.shown.filter(({ time }) => time != null).sort((a, b) => a.time - b.time);
  const rows = timelineRows(data, faults);
  const width = byId("timeline").clientWidth;
  const longest = Math.max(13, ...rows.map(({ name }) => name.length));
  const x = scale(from, to, Math.min((longest + 3) * LETTER_PIXELS + 1, width / 4, 240), width - 18);

  let height = 0;
  const tops = rows.map((row) => (height += row.height) - row.height);
  const across = (kind) => (time) => rule(kind, x(time), rows[0].height, x(time), height);
  const struck = inView(faults, x).map(timeOf);
  const picture = svg("svg", { width, height, role: "img", "aria-label": "Timeline" },
    ...ticks(x, 90, clockStride).values.map(across("grid")),
    ...rows.map((row, i) =>
      svg("g", { transform: `translate(0,${tops[i]})` }, rowLabel(row, x.start), ...row.draw(x))),
    ...(struck.length <= 40 ? struck.map(across("strike")) : []));
  explain(picture, (left, top) => {
    const row = rows[lastUpTo(tops, top, Number)];
    return left < x.start ? row?.name : row?.describe(x, x.invert(left));
  });
  zoomByDragging(picture, x, height, zoom);
  byId("timeline").replaceChildren(picture);
}
