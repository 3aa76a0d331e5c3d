// The timeline chart of a run, by event or by time, with a cursor at the chosen seq.

import { fill, h, redraw } from "./dom.js";
import { clock, compact, count, dollars, duration } from "./format.js";
import { choice } from "./components.js";

const LANES = { owners: "Owner", model: "Model", tools: "Tools", marks: "Marks" };
const LABEL_PX_MIN = 64;
const CURVES = [
  { key: "context_tokens", title: "Context" },
  { key: "cost_usd", title: "Cost" },
];

export function timeline(goTo) {
  let unit = "seq";
  let run = null;
  let snapshot = null;
  const rows = h("div.lanes");
  const cursor = h("div.cursor");
  const ticks = h("div.axis");
  const readings = new Map(CURVES.map(({ key }) => [key, h("b")]));

  function extent() {
    if (unit === "seq") return [1, Math.max(2, run.last)];
    const spans = Object.values(run.timeline.lanes).flat();
    const first = Math.min(...spans.map((span) => span.from_ms));
    return [first, Math.max(first + 1, ...spans.map((span) => span.to_ms))];
  }

  /** A function from a seq or a time to a percentage of the width. */
  function scale() {
    const [first, last] = extent();
    return (at) => Math.max(0, Math.min(100, (100 * (at - first)) / (last - first)));
  }

  function draw() {
    const x = scale();
    const { lanes, samples } = run.timeline;
    const loadedTo = run.reading && unit === "seq" ? x(run.seq) : 100;
    const start = (span) => x(span[`from_${unit}`]);
    // A mark's label may reach as far as the next mark.
    const mark = (span, next) => placed(span, start(span), next ? start(next) : 100, span.label);

    function bar(span, lane) {
      const text = [lane !== "model" && span.label, took(span)].filter(Boolean).join(" · ");
      return placed(span, start(span), x(span[`to_${unit}`]), text);
    }

    redraw(rows, [unit, run.seq, run.last, run.timeline], () => [
      Object.entries(LANES).map(([name, title]) => [
        h("span.lane-name", title),
        h(
          `div.lane.${name}`,
          lanes[name].map((span, index, all) =>
            name === "marks" ? mark(span, all[index + 1]) : bar(span, name),
          ),
        ),
      ]),
      CURVES.map(({ key, title }) => [
        h("span.lane-name", title, readings.get(key)),
        curve(samples, key, x, unit, loadedTo),
      ]),
    ]);
    const [first, last] = extent();
    const ends =
      unit === "seq"
        ? ["seq 1", count(run.last)]
        : [clock(first), `${duration(last - first)} later`];
    fill(ticks, run.seq > 0 && ends.map((text) => h("span", text)));
    if (snapshot) point(snapshot);
  }

  function point(shown) {
    snapshot = shown;
    cursor.style.left = `${scale()(unit === "seq" ? snapshot.seq : Date.parse(snapshot.time))}%`;
    const { context_tokens, totals, lacks_cost } = snapshot.state;
    fill(readings.get("context_tokens"), compact(context_tokens));
    fill(readings.get("cost_usd"), dollars(totals.cost_usd, lacks_cost));
  }

  function onclick(event) {
    const box = overlay.getBoundingClientRect();
    if (event.target.matches(":not(.owners) > [data-seq]"))
      return goTo(Number(event.target.dataset.seq));
    if (event.clientX < box.left) return;
    const [first, last] = extent();
    const at = first + ((last - first) * (event.clientX - box.left)) / box.width;
    if (unit === "seq") return goTo(Math.round(at));
    const ended = Object.values(run.timeline.lanes)
      .flat()
      .filter((span) => span.to_ms <= at);
    goTo(Math.max(1, ...ended.map((span) => span.to_seq)));
  }

  const overlay = h("div.overlay", cursor);
  const units = choice(
    "Axis",
    [
      ["seq", "Events"],
      ["ms", "Time"],
    ],
    unit,
    (chosen) => {
      unit = chosen;
      draw();
    },
  );
  const element = h(
    "div.timeline",
    h("div.plot", { onclick }, rows, overlay),
    h("div.under", units.element, ticks),
  );

  function show(outline) {
    run = outline;
    draw();
  }
  return { element, show, point };
}

/** A span from `from` to `to` percent of its lane, with `text` if it has room for any. */
function placed(span, from, to, text) {
  const others = span.count > 1 ? ` and ${count(span.count - 1)} more` : "";
  const attributes = {
    "data-kind": span.kind,
    "data-seq": span.seq,
    "data-merged": span.count > 1,
    title: [span.label + others, took(span), `seq ${span.seq}`].filter(Boolean).join(" · "),
    style: { left: `${from}%`, width: `${Math.max(0, to - from)}%` },
  };
  return h("span", attributes, ((to - from) * innerWidth) / 100 > LABEL_PX_MIN && text);
}

const took = (span) => span.duration_ms > 0 && duration(span.duration_ms);

function curve(samples, key, x, unit, end) {
  const known = samples.filter((sample) => sample[key] != null);
  if (known.length === 0) return h("div.lane.unknown", "not recorded");
  const peak = Math.max(...known.map((sample) => sample[key])) || 1;
  const steps = known.map(
    (sample) => `H${x(sample[unit]).toFixed(2)}V${(100 - (92 * sample[key]) / peak).toFixed(1)}`,
  );
  const line = `M${x(known[0][unit]).toFixed(2)} 100${steps.join("")}H${end}`;
  return h(
    `svg.curve.${key}`,
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
    h("path.area", { d: `${line}V100Z` }),
    h("path.edge", { d: line }),
  );
}
