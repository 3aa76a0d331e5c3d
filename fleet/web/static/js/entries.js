// One entry of the conversation: a message, a model's turn with its calls, or a notice.

import { oneLine, pill, runLink, sentence, value } from "./components.js";
import { h } from "./dom.js";
import { clock, compact, date, dollars, duration, plural } from "./format.js";
import { runHref } from "./route.js";

const NOTICE_CHARS_MAX = 300;
const SOURCES = {
  duplicate: "deduplicated",
  person: "from a person",
  reconcile: "reconciled",
  late: "late",
  recorded: "recorded",
};
const NO_RESULT = {
  running: "Running…",
  awaiting_approval: "Waiting for approval.",
  approved: "It has not run yet.",
  denied: "It will not run.",
  expired: "It will not run.",
  in_doubt: "The outcome is unknown: the call may have run.",
  done: "It happened.",
  not_done: "It did not happen.",
  no_result: "The run ended with no result for it.",
};

export function fold({ folded, isChosen }, actions) {
  const titles = [...new Set(folded.map((each) => each.title))].join(" · ");
  const summary = h("summary.line", `${plural(folded.length, "routine event")}: ${titles}`);
  const details = h("details", { open: isChosen }, summary);
  const list = () =>
    h(
      "ol.entries",
      folded.map((each) => entry(each, actions)),
    );
  // Most folds are never opened, so their entries are drawn on demand.
  if (isChosen) details.append(list());
  else details.addEventListener("toggle", () => details.append(list()), { once: true });
  return h("li.fold", details);
}

export function entry(data, { runId, goTo, showRequest, toggleLength }) {
  const { seq, calls, long } = data;
  const texts = [data.text, data.thinking, ...calls.flatMap((call) => [call.args, call.result])];
  const isCut = texts.some((each) => each?.cut);
  const title = `Go to seq ${seq}, at ${clock(data.time)}`;
  const length = { onclick: () => toggleLength(seq), "data-key": `length ${seq}` };
  return h(
    `li.entry.${data.kind}`,
    { "aria-current": data.current && "step", "data-tone": data.tone, "data-long": long },
    // The arrow keys do the same, so a stamp is not a tab stop.
    h("button.stamp", { onclick: () => goTo(seq), title, tabindex: -1 }, seq),
    h(
      "div.body",
      data.kind === "notice" ? notice(data) : data.kind !== "call" && message(data, showRequest),
      calls.map(callBox),
      data.more_calls > 0 && h("p.muted", `and ${plural(data.more_calls, "more call")}`),
      long && isCut && downloadLinks(runId, data),
      (long || isCut) && h("button.link", length, long ? "Show less" : "Show more"),
      data.alarms.map((alarm) => h("div", { "data-tone": "bad" }, notice(alarm))),
    ),
  );
}

function downloadLinks(runId, { seq, calls }) {
  const seqs = [seq, ...calls.filter((call) => call.result?.cut).map((call) => call.result_seq)];
  const link = (each) =>
    h(
      "a",
      {
        href: `api/runs/${runId}/events?after=${each - 1}&limit=1`,
        download: `${runId}-${each}.json`,
      },
      `event ${each}`,
    );
  return h("p.muted.whole", "Too long to show. Download ", seqs.map(link));
}

function notice({ title, text, run_id, task, long }) {
  const what = h("span.what", title);
  if (text && (text.json || text.text.length > NOTICE_CHARS_MAX)) {
    const summary = h("summary.line", what, " ", oneLine(text).slice(0, NOTICE_CHARS_MAX));
    return h("details", { open: long }, summary, value(text));
  }
  const link = task ? h("a.item", { href: runHref(run_id) }, task) : run_id && runLink(run_id);
  return h("div", what, " ", link, text && h("span.prose.muted", sentence(text.text)));
}

function message(data, showRequest) {
  const saw = {
    onclick: () => showRequest(data.seq - 1),
    title: "The request that led to this turn",
    "data-key": `saw ${data.seq}`,
  };
  const facts = [
    data.input_tokens != null && `${compact(data.input_tokens)} in`,
    data.output_tokens != null && `${compact(data.output_tokens)} out`,
    data.cost_usd != null && dollars(data.cost_usd),
    data.is_total && "for all turns so far",
    data.duration_ms != null && duration(data.duration_ms),
  ];
  const text = data.markdown
    ? h("div.markdown", data.markdown.map(markdown), data.text.cut && h("p.cut", "…"))
    : prose(data.text);
  return [
    h(
      "header",
      h("b", data.title),
      data.thread && pill("thread", `side conversation ${data.thread}`),
      data.discarded && pill("error", "discarded"),
      h("span.muted", facts.filter(Boolean).join(" · ")),
      data.kind === "turn" && !data.thread && h("button.link.saw", saw, "What it saw"),
    ),
    data.discarded && h("p.problem", data.discarded.text),
    data.thinking && h("details.thinking", h("summary", "Thinking"), prose(data.thinking)),
    data.text.text && text,
  ];
}

const prose = ({ text, cut }) => h("p.prose", text, cut && h("span.cut", " …"));

/** The server has parsed the Markdown into texts and [tag, attributes, children]. */
const markdown = (node) =>
  typeof node === "string" ? node : h(node[0], node[1], node[2].map(markdown));

function callBox(call) {
  const facts = [
    call.attempts > 1 && plural(call.attempts, "attempt"),
    call.duration_ms != null && duration(call.duration_ms),
    `call ${call.id}`,
  ];
  const source = Object.hasOwn(SOURCES, call.source) && SOURCES[call.source];
  return h(
    "div.call",
    { "aria-current": call.current && "step" },
    h(
      "header",
      h("b.mono", call.tool),
      call.status !== "unknown" && pill(call.status),
      source && pill("deduplicated", source),
      call.undone && pill("undone"),
      h("span.muted.line", facts.filter(Boolean).join(" · ")),
    ),
    h(
      "div.args",
      value(call.args),
      call.asked_args && h("details", h("summary", "As first asked"), value(call.asked_args)),
    ),
    h(
      "div.result",
      call.result ? value(call.result) : h("p.muted", NO_RESULT[call.status] ?? "No result yet."),
    ),
    call.answers.map(({ words, comment, value: given, time }) =>
      h(
        "p.answer",
        h("b", words),
        comment && `: ${comment}`,
        given && [" ", h("code", oneLine(given))],
        " ",
        h("time.muted", { datetime: time }, date(time)),
      ),
    ),
  );
}
