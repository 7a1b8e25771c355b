
// Fills in page.html from the data that report.c has put there.

const data = JSON.parse(byId("data").textContent);
const { run, verdict, faults, metric, lanes } = data;
// A job that a fault has wedged writes no more lines.
if (run.start) run.seconds = Math.max(run.seconds, ...faults.shown.map(({ time }) => time ?? 0));
const totalSeconds = (fault) => (fault.recovery?.total_ms ?? 0) / 1000;
const recoveries = faults.shown.filter((fault) => fault.recovery);
const slowest = Math.max(0, ...recoveries.map(totalSeconds));
const note = (id, ...sentences) => (byId(id).textContent = sentences.filter(Boolean).join(" "));

function showHeader() {
  const endings = { done: ["Finished", "passed"], stopped: ["Stopped"], failed: ["Failed", "failed"] };
  const [status, tone] = !verdict ? endings[run.end?.event] ?? [data.live ? "Live" : "Not finished"]
    : verdict.passed ? ["Passed", "passed"] : endings.failed;
  const name = verdict?.name ?? run.name;
  document.title = `${status}: ${name}`;
  fill(byId("status"), { class: `badge ${tone ?? ""}` }, [status]);
  byId("name").textContent = name;
  const start = new Date(run.start * 1000).toJSON()?.slice(0, 19).replace("T", " ");
  byId("subtitle").textContent = [
    `reknit ${data.release} ${verdict ? "drill" : "run"}`,
    run.start ? `${start} UTC` : "the job left no history",
    run.end && run.end.event !== "done" && run.end.reason,
  ].filter(Boolean).join(" · ");
}

function showFigures() {
  const { usual_step_ms: stepMs } = data.pace;
  const hasControl = verdict?.goodput != null;
  const goodput = hasControl ? verdict.goodput : data.pace.goodput;
  const totals = recoveries.map(totalSeconds).sort((a, b) => a - b);
  const median = (totals[(totals.length - 1) >> 1] + totals[totals.length >> 1]) / 2;
  const isWhole = faults.count === faults.shown.length;
  const unfired = faults.shown.filter(({ time }) => time == null).length;
  const figures = [
    ["Goodput", goodput == null ? "–" : `${(100 * goodput).toFixed(1)}%`,
      goodput == null ? "not measured" : hasControl ? "of an undisturbed run" : "of its own usual pace"],
    [verdict ? "Faults" : "Interruptions", whole(faults.count),
      unfired ? `${whole(unfired)} never fired` : counted(run.generations, "generation")],
    ["Slowest recovery", totals.length ? duration(slowest) : "–",
      totals.length > 1 && isWhole ? `median ${duration(median)}` : ""],
    ["Steps", whole(run.step), stepMs ? `${duration(stepMs / 1000)} each, between swaps` : ""],
    ["Time", duration(run.seconds), run.most_workers ? `up to ${counted(run.most_workers, "worker")}` : ""],
  ];
  byId("figures").append(...figures.map(([name, value, remark]) =>
    html("div", {}, html("dt", {}, name), html("dd", {}, value), html("dd", { class: "note" }, remark))));
  note("goodput-meaning", hasControl
    ? "is the time from the first commit to the last in an undisturbed run of the same workers, " +
      "over that time in this run."
    : "is the steps gained, times the mean time between two commits of one generation, over the " +
      "time from the first commit to the last. Time between a stop and a restart is left out. " +
      "Steps that are slower for want of workers do not lower it.");
}

function showVerdict() {
  byId("verdict").hidden = false;
  const signs = { passed: "✓", failed: "✗", skipped: "–" };
  const failedFirst = (a, b) => (b.status === "failed") - (a.status === "failed");
  byId("checks").append(...[...verdict.checks].sort(failedFirst).map(({ name, status, detail }) =>
    html("li", { class: status in signs ? status : "" },
      html("span", { role: "img", "aria-label": status }, signs[status] ?? "?"),
      html("b", {}, status === "skipped" ? `${name} (skipped)` : name),
      html("span", { class: "note" }, detail ?? ""))));
  const differs = verdict.reference_digest !== verdict.digest;
  const facts = [["Digest", verdict.digest], ["Reference", differs && verdict.reference_digest],
    ["Replay", verdict.replay]];
  byId("facts").append(...facts.filter(([, text]) => text)
    .flatMap(([name, text]) => [html("dt", {}, name), html("dd", {}, text)]));
}

// ---- The timeline

let view = [0, run.seconds];

function zoom(from, to) {
  const SHORTEST_SECONDS = 1e-4;
  const start = Math.max(from, 0);
  view = [start, Math.max(Math.min(to, run.seconds), start + SHORTEST_SECONDS)];
  byId("whole").hidden = view[0] === 0 && view[1] >= run.seconds;
  drawTimeline(data, ...view, zoom);
}

function showTimelineKey() {
  const used = new Set([lanes.job, ...lanes.processes.map(({ changes }) => changes)]
    .flatMap((changes) => changes.map(([, state]) => lanes.states[state])));
  const entries = lanes.states.filter((state) => state !== "absent" && used.has(state))
    .map((state) => [state, state]);
  const hasCheckpoints = data.marks.shown.some(({ event }) => event === "checkpoint");
  legend("timeline-legend", hasCheckpoints ? [...entries, ["text", "checkpoint"]] : entries);
  byId("whole").onclick = () => zoom(0, run.seconds);
  note("timeline-note",
    lanes.count > lanes.processes.length &&
      `Of ${whole(lanes.count)} processes, these ${lanes.processes.length} changed most often.`,
    data.swaps.count > data.swaps.shown.length &&
      `Of ${whole(data.swaps.count)} swaps, ${whole(data.swaps.shown.length)} are numbered.`,
    data.pace.thinned_commits &&
      `The history is thinned: the curves pass over ${counted(data.pace.thinned_commits, "commit")}.`,
    run.damaged_lines && `${counted(run.damaged_lines, "line")} of the history could not be read.`);
}

// ---- Faults

const milliseconds = (ms) => (ms < 100 ? ms.toFixed(1) : whole(ms));

function recoveryCells({ time, recovery }) {
  const colspan = PARTS.length + 2;
  if (time == null) return [html("td", { class: "failed", colspan }, "never fired")];
  if (!recovery) return [html("td", { class: "note", colspan }, "no recovery on record")];
  const ms = (part) => Number(recovery[`${part}_ms`]);
  const pieces = PARTS.map((part) =>
    html("i", { style: `width: ${100 * ms(part) / ms("total")}%; background: var(--${part})` }));
  const bar = html("div", { class: "bar", style: `width: ${ms("total") / 10 / slowest}%` }, ...pieces);
  return [
    html("td", {}, bar),
    ...PARTS.map((part) => html("td", { class: "number note" }, ms(part) ? milliseconds(ms(part)) : "–")),
    html("td", { class: "number" }, milliseconds(ms("total"))),
  ];
}

function tableRow(fault) {
  const row = html("tr", {},
    html("td", {}, fault.time == null ? "–" : moment(fault.time, 0.01, run.seconds)),
    html("td", {}, faultName(fault), html("span", { class: "note" }, fault.phase ? ` · ${fault.phase}` : "")),
    html("td", { class: "number" }, fault.step ? whole(fault.step) : "–"),
    ...recoveryCells(fault));
  if (fault.time == null) return row;
  const swap = fault.recovery && data.swaps.shown[lastUpTo(data.swaps.shown, fault.time, timeOf) + 1];
  const ends = [fault.end_time, swap?.time].map((time) => (time ?? 0) - fault.time);
  const seconds = Math.max(totalSeconds(fault), ...ends, 0.005);
  row.tabIndex = 0;
  row.onclick = () => {
    zoom(fault.time - seconds, fault.time + 3 * seconds);
    byId("timeline").scrollIntoView({ block: "nearest" });
  };
  row.onkeydown = ({ key }) => key === "Enter" && row.click();
  return row;
}

function showFaults() {
  byId("faults-title").textContent = verdict ? "Faults and recoveries" : "Interruptions";
  if (!faults.count) return note("faults-note", "There were none.");
  byId("faults").hidden = false;
  const rows = faults.shown.map((fault) => [fault, tableRow(fault)]);
  const sortBy = (key) => () => byId("faults").tBodies[0].replaceChildren(
    ...rows.sort(([a], [b]) => key(a) - key(b)).map(([, row]) => row));
  byId("by-time").onclick = sortBy((fault) => fault.time ?? -1);
  byId("by-total").onclick = sortBy((fault) => -totalSeconds(fault));
  byId("by-time").click();
  const mean = (part) =>
    recoveries.reduce((sum, { recovery }) => sum + recovery[`${part}_ms`], 0) / recoveries.length;
  note("faults-note",
    faults.count > rows.length && `These are the slowest ${whole(rows.length)}.`,
    recoveries.length &&
      `On average: ${PARTS.map((part) => `${part} ${duration(mean(part) / 1000)}`).join(", ")}.`,
    "Select a row to zoom to it.");
}

// ---- The metric

function drawMetric() {
  const points = [...metric.run, ...metric.reference];
  if (!points.length) return;
  const [width, height] = [byId("metric").clientWidth, 250];
  const extent = (i) => [Math.min, Math.max].map((pick) => pick(...points.map((point) => point[i])));
  const [low, high] = extent(1);
  const margin = (high / 25 - low / 25) || Math.abs(low) / 25 || 1;
  const x = scale(...extent(0), 46, width - 28);
  const y = scale(low - margin, high + margin, height - 24, 6);
  const curve = (kind, line) => (line.length ? [svg("path", { class: kind, d: trace(line, x, y) })] : []);
  const split = x(metric.first_difference);
  const picture = svg("svg", { width, height, role: "img", "aria-label": metric.name },
    ...ticks(y, 32, roundStride).values.flatMap((value) => [
      rule("grid", x.start, y(value), x.end, y(value)),
      label(Math.abs(value) >= 1e6 ? Number(rounded(value, 3)).toExponential() : rounded(value, 6),
        x.start - 6, y(value), "end")]),
    ...ticks(x, 70, wholeStride).values.map((step) => label(whole(step), x(step), height - 9, "middle")),
    ...curve("curve reference", metric.reference), ...curve("curve", metric.run),
    ...(metric.first_difference ? [rule("strike", split, y.end, split, y.start)] : []));
  explain(picture, (left) => [["this run", metric.run], ["reference", metric.reference]]
    .filter(([, line]) => line.length).map(([name, line]) => {
      const [step, value] = nearest(line, x.invert(left));
      return `${name}, step ${whole(step)}: ${rounded(value, 7)}`;
    }).join("\n"));
  byId("metric").replaceChildren(picture);
}

function showMetricKey() {
  if (!metric) return note("metric-note", "The trainer logged none.");
  const hasReference = metric.reference.length > 0;
  byId("metric-title").textContent = `${metric.name === "loss" ? "Loss" : metric.name} by step`;
  legend("metric-legend", hasReference ? [["accent", "this run"], ["reference", "reference"]] : []);
  note("metric-note",
    hasReference && (metric.first_difference
      ? `It first differs from the reference at step ${whole(metric.first_difference)}.`
      : "It equals the reference exactly, at every step that both have."),
    metric.not_finite && `It is missing or not finite at ${counted(metric.not_finite, "step")}.`);
}

function drawCharts() {
  zoom(...view);
  if (metric) drawMetric();
}

showHeader();
showFigures();
if (verdict) showVerdict();
showTimelineKey();
showFaults();
showMetricKey();
drawCharts();
addEventListener("resize", drawCharts);
