// The side panel: the run's state, the model's next request, or the raw event.

import { h, redraw } from "./dom.js";
import { lazyList } from "./lazy-list.js";
import { amount, capital, compact, count, dollars, duration, words } from "./format.js";
import { choice, pill, runLink, runPill, sentence, value } from "./components.js";
import { runHref } from "./route.js";

const PANELS = [
  ["state", "State"],
  ["request", "Request"],
  ["event", "Event"],
];
const MESSAGES = 12;
const MORE = 50;
const LONG_CHARS = 50000;
const MESSAGES_MAX = 2000;

export function inspector(runId, onChange) {
  let panel = "state";
  let messages = MESSAGES;
  let chars = null;
  let shownRequest = null;
  const openSections = new Set();
  const body = h("div.panel", { tabindex: 0, "data-scrolls": true });
  const preamble = h("div.part");
  const sent = h("div.part");
  const footnote = h("p.muted");
  const messageList = lazyList(body, sent, message);
  const at = h("span.muted.at");
  const tabs = choice("Panel", PANELS, panel, (chosen) => {
    panel = chosen;
    onChange();
  });

  function show(snapshot, run) {
    at.textContent = `after seq ${snapshot.seq}`;
    at.dataset.seq = snapshot.seq;
    const alarms = run.alarms.filter((alarm) => alarm.seq <= snapshot.seq);
    const request = panel === "request" && snapshot.request && snapshot.seq;
    const hasMoved = request !== shownRequest;
    if (request) showRequest(snapshot.seq, snapshot.request, hasMoved);
    else if (panel === "request" && run.reading)
      redraw(body, "loading", () => h("p.muted", "The request is shown when loading reaches it."));
    else if (panel === "event" && snapshot.event) redraw(body, snapshot.event, value);
    else
      redraw(
        body,
        [snapshot.seq, snapshot.state, alarms, run.version, run.silent, run.children, run.forks],
        ([seq, state]) => statePanel(run, seq, state, alarms),
      );
    // Scroll a request to its end, where the newest messages are.
    if (hasMoved) body.scrollTop = request ? body.scrollHeight : 0;
    shownRequest = request;
  }

  /** A section that stays open or closed when the seq changes. */
  function collapsible(title, excerpt) {
    const ontoggle = (event) =>
      event.target.open ? openSections.add(title) : openSections.delete(title);
    return (
      excerpt &&
      h("details", { open: openSections.has(title), ontoggle }, h("summary", title), value(excerpt))
    );
  }

  function showEarlier() {
    messages = Math.min(messages + MORE, MESSAGES_MAX);
    onChange();
  }

  function showMore() {
    chars = LONG_CHARS;
    body.focus(); // the button is about to go
    onChange();
  }

  function showRequest(seq, { settings, system, tools, earlier, messages }, hasMoved) {
    const whole = h(
      "a",
      { href: `api/runs/${runId}/request?to=${seq}`, download: `${runId}-request-${seq}.json` },
      "Download the full request",
    );
    redraw(body, "request", () => [preamble, sent, footnote]);
    redraw(preamble, [settings, system, tools, earlier > 0], () => [
      collapsible("Model and parameters", settings),
      collapsible("System prompt", system),
      collapsible("Tools", tools),
      earlier > 0 && h("button", { onclick: showEarlier }, "Show earlier messages"),
    ]);
    redraw(footnote, seq, () => ["This is what the model would be sent next. ", whole]);
    const offered = messages.map((each) => ({ ...each, hasMore: each.body.cut && !chars }));
    if (hasMoved) messageList.showEnd(offered);
    else messageList.showAll(offered);
  }

  function message({ role, body, hasMore }) {
    const more = hasMore && h("button.link", { onclick: showMore }, "Show more");
    return h("div.sent", h("h3", role), value(body), more);
  }

  const element = h(
    "section.card.inspector",
    { "aria-label": "Inspector" },
    h("div.heading", tabs.element, at),
    body,
  );

  /** Returns whether there is such a panel. */
  function select(name) {
    const exists = PANELS.some(([each]) => each === name);
    panel = exists ? name : "state";
    tabs.select(panel);
    return exists;
  }

  function open(name) {
    select(name);
    onChange();
    element.scrollIntoView({ block: "nearest" });
  }

  function focusNextChild() {
    if (panel !== "state") return open("state");
    const links = [...body.querySelectorAll("a.child")];
    links[(links.indexOf(document.activeElement) + 1) % links.length]?.focus();
  }
  return {
    element,
    show,
    select,
    open,
    focusNextChild,
    wanted: () => ({ panel: panel === "state" ? null : panel, messages, chars }),
  };
}

function statePanel(run, seq, state, alarms) {
  const runId = run.run_id;
  const { totals, owner } = state;
  const figures = [
    ["Turns", count(totals.model_turns)],
    ["Calls", count(totals.tool_calls)],
    ["Errors", count(totals.tool_errors)],
    ["Tokens in", compact(totals.input_tokens)],
    ["Tokens out", compact(totals.output_tokens)],
    ["Cost", dollars(totals.cost_usd, state.lacks_cost)],
  ];
  const facts = [
    ["Status", runPill(seq === run.last ? run : state)],
    ["Reason", state.outcome && state.reason],
    ["Owner", owner && `process ${owner.pid} on ${owner.host}`],
    ["Working time", state.working_s != null && duration(1000 * state.working_s)],
    [
      "Budget",
      Object.entries(state.limits)
        .map(([name, limit]) => amount(name, limit))
        .join(", "),
    ],
    ["Progress", state.marker?.text],
    [
      "Waiting for",
      state.questions.map(question).join(", "),
    ],
  ];
  const alarm = (each) => [
    h("a", { href: runHref(runId, each.seq) }, capital(words(each.kind))),
    " ",
    each.summary,
  ];
  const known = new Map(run.children.map((each) => [each.run_id, each]));
  const children = state.children
    .filter((id) => run.reading || known.has(id))
    .map((id) => known.get(id) ?? { run_id: id });
  const child = (each) => [
    h("a.child", { href: runHref(each.run_id), title: each.run_id }, each.task || each.run_id),
    " ",
    each.status && runPill(each),
  ];
  const fork = (each) => [
    runLink(each.run_id),
    h("span.muted", ` after seq ${each.parent.seq} `),
    runPill(each),
    " ",
    h("a", { href: `#/compare/${each.run_id}` }, "Compare"),
  ];
  return [
    section("Tasks", state.tasks.length > 0 && h("ol.tasks", state.tasks.map(task))),
    h(
      "div.figures",
      figures.map(([name, figure]) => h("div", h("span.muted", name), h("strong", figure))),
    ),
    h(
      "dl.facts",
      facts.filter(([, fact]) => fact).map(([name, fact]) => [h("dt", name), h("dd", fact)]),
    ),
    section("Progress", state.progress && value(state.progress)),
    section("Alarms", list(alarms.map(alarm))),
    section("Child runs", list(children.map(child))),
    section("Forks", list(run.forks.map(fork))),
    section("Result", state.result && value(state.result)),
    section("Completed", list(state.completed)),
    section("Next", list(state.next_steps.map(sentence))),
    section(
      "Try again from here",
      !state.outcome &&
        h("code.command", `agent-journal fork ${runId} --at ${seq} ${run.journal_flag}`),
    ),
  ];
}

function question({ kind, tool, name }) {
  const subject = tool ?? name;
  return words(kind) + (subject ? ` (${subject})` : "");
}

const section = (title, content) => content && h("div", h("h3", title), content);
const list = (items) =>
  items.length > 0 &&
  h(
    "ul",
    items.map((item) => h("li", item)),
  );

function task({ id, goal, status = "pending", attempts, error }) {
  return h(
    "li",
    pill(status),
    h(
      "div",
      h("b", id),
      " ",
      goal,
      Number(attempts) > 1 && h("span.muted", ` · ${attempts} attempts`),
      error && h("p.problem.prose", error),
    ),
  );
}
