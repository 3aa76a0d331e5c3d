// The run view: the timeline, and the transcript and state at the seq chosen on the slider.

import { get, oneAtATime } from "./api.js";
import { cardList } from "./cards.js";
import { toast } from "./dialog.js";
import { fill, h, redraw } from "./dom.js";
import { forkRun } from "./fork.js";
import { count } from "./format.js";
import { inspector } from "./inspector.js";
import { saveInUrl } from "./route.js";
import { headingOf, runHead } from "./run-head.js";
import { scrubber } from "./scrubber.js";
import { timeline } from "./timeline.js";
import { transcript } from "./transcript.js";

export function runView({ runId = "" }, refreshPage) {
  const path = `page/runs/${encodeURIComponent(runId)}`;
  let run = null;
  /** null follows the run's latest event. */
  let seq = null;
  let find = null;
  let badParameter = null;
  /** Whether the user has just followed a link to one event. */
  let isLinked = false;
  let shownKey = null;
  let snapshot = null;

  const showSnapshot = oneAtATime(async () => {
    const wanted = { seq: place(), find, ...conversation.wanted(), ...side.wanted() };
    const isEarly = Boolean(run.reading) && wanted.seq > run.seq;
    const changes = isEarly ? [] : [run.version, !run.reading, run.alarms.length, run.children];
    const key = JSON.stringify([wanted, run.forks, ...changes]);
    const isPlaceKnown = !run.reading || wanted.seq === (seq ?? run.reading.of);
    if (run.seq === 0 || (isPlaceKnown && key === shownKey)) return;
    const route = isEarly ? "early-moment" : "moment";
    const found = isPlaceKnown ? await get(`${path}/${route}`, wanted) : {};
    shownKey = isPlaceKnown ? key : null;
    snapshot = found.seq ? found : null;
    element.classList.toggle("not-reached", !snapshot);
    if (!snapshot) return;
    conversation.show({ ...snapshot, follows: seq == null, find: wanted.find }, run);
    side.show(snapshot, run);
    slider.show(snapshot);
    chart.point(snapshot);
    if (isLinked) conversation.reveal();
    isLinked = false;
  });
  const place = () => Math.min(seq ?? run.last, run.last);

  function change() {
    saveInUrl({ seq, panel: side.wanted().panel, find });
    if (run) showSnapshot().catch(refreshPage);
  }

  /** `found` is the text to highlight there. */
  function goTo(wanted, found = null) {
    if (!run) return;
    cards.removeResolved();
    seq = wanted == null ? null : Math.max(1, run.reading ? wanted : Math.min(wanted, run.seq));
    find = found;
    isLinked = Boolean(found);
    badParameter = null;
    showPlace();
    change();
  }

  function showPlace() {
    const isPastEnd = seq > run.seq && !run.reading;
    const missing = `This run has no event ${count(seq)}: its last, ${count(run.seq)}, is shown.`;
    fill(problem, badParameter ?? (isPastEnd && missing));
    slider.moveTo(place(), run.last, seq == null);
  }

  function showRequest(at) {
    goTo(at);
    side.open("request");
  }

  function navigate(query, isReturn) {
    const text = query.get("seq");
    const isSeq = /^[1-9]\d{0,14}$/.test(text);
    const isPanel = side.select(query.get("panel") ?? "state");
    seq = isSeq ? Number(text) : null;
    find = query.get("find")?.trim().slice(0, 1000) || null;
    if (find) slider.setText(find);
    isLinked = isSeq && !isReturn;
    badParameter = null;
    if (text && !isSeq) badParameter = `seq must be a whole number from 1, so the end is shown.`;
    if (!isPanel) badParameter = "panel must be state, request or event.";
  }

  const head = h("header.run-head");
  const problem = h("p.problem", { role: "alert" });
  const reading = h("p.reading", { role: "status" });
  const fork = () => (snapshot ? forkRun(runId, snapshot) : toast("The run is still loading."));
  const chart = timeline(goTo);
  const slider = scrubber(path, goTo, fork);
  const conversation = transcript(runId, { goTo, onChange: change, showRequest });
  const side = inspector(runId, change);
  const cards = cardList(refreshPage);
  const element = h("div.run-page");

  async function refresh() {
    run = await get(path);
    // While it loads, `seq` is the last event that is loaded. The fleet's view knows its length.
    run.last = Math.max(run.seq, run.reading?.of ?? 0);
    // Send this request first, so that the server works on it while the rest is drawn.
    const showing = showSnapshot();
    if (!element.hasChildNodes()) {
      const time = h(
        "section.card.time",
        { "aria-label": "Timeline" },
        reading,
        chart.element,
        slider.element,
        problem,
      );
      element.append(head, time, h("div.side", cards.element, side.element), conversation.element);
    }
    redraw(head, headingOf(run), (heading) => runHead(runId, heading, refreshPage));
    if (!run.reading) cards.show(run.inbox);
    chart.show(run);
    showPlace();
    const total = run.reading?.of ? ` of ${count(run.reading.of)}` : "";
    fill(reading, `Loading the run: ${count(run.seq)}${total} events`).hidden = !run.reading;
    await showing;
    if (run.reading && element.isConnected) setTimeout(refreshPage);
  }

  function onKey(event) {
    if (event.key === "p") head.querySelector("a.parent")?.click();
    else if (event.key === "c") side.focusNextChild();
    else return slider.onKey(event);
    return true;
  }

  return {
    title: runId,
    element,
    navigate,
    onKey,
    refresh: oneAtATime(refresh),
    isAffectedBy: (row) => row.run_id === runId || row.parent?.run_id === runId,
  };
}
