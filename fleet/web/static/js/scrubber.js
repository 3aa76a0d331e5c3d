// Controls for choosing a seq: a slider, step buttons, jumps to notable events, and a search.

import { NEEDS } from "./commands.js";
import { toast } from "./dialog.js";
import { fill, h } from "./dom.js";
import { count, date } from "./format.js";
import { get } from "./api.js";

const STRIDE = 10;
const JUMPS = new Map([
  ["e", "error"],
  ["a", "alarm"],
  ["f", "effect"],
]);

/** `goTo(null)` follows the latest event. */
export function scrubber(path, goTo, onFork) {
  let seq = 1;
  let last = 1;
  /** null while the run is loading. */
  let neighbours = null;
  const step = (by) => goTo(seq + by > last ? null : seq + by);
  const slider = h("input.slider", {
    type: "range",
    min: 1,
    "aria-label": "Event",
    oninput: () => goTo(slider.valueAsNumber),
  });
  const typed = h("input.seq", {
    type: "number",
    min: 1,
    "aria-label": "seq",
    onchange: () => goTo(Math.round(typed.valueAsNumber) || null),
  });
  const total = h("span.muted");
  const event = h("span.event.line");
  const latest = h(
    "button",
    { onclick: () => goTo(null), title: "Follow the latest event (End)" },
    "Latest",
  );
  const searchInput = h("input", {
    type: "search",
    maxlength: 1000,
    placeholder: "Find text",
    "aria-label": "Find in this run",
    onkeydown: (key) => key.key === "Enter" && find(key.shiftKey),
  });
  const jumps = [...JUMPS.values()].map((kind) => {
    const arrow = (side, text) =>
      h("button.quiet", { "aria-label": `${side} ${kind}`, onclick: () => jump(kind, side) }, text);
    return { kind, previous: arrow("previous", "‹"), next: arrow("next", "›") };
  });

  function jump(kind, side) {
    if (!neighbours) toast("The run is still loading.");
    else if (neighbours[kind][side]) goTo(neighbours[kind][side]);
    else toast(`This run has no ${kind}s.`);
  }

  async function find(backwards) {
    if (!searchInput.value.trim()) return;
    try {
      const hit = await get(`${path}/find`, {
        text: searchInput.value.trim(),
        seq,
        side: backwards ? "previous" : "next",
      });
      if (hit.seq) goTo(hit.seq, searchInput.value.trim());
      else toast("No event of this run contains that text.");
    } catch (error) {
      toast(error.message);
    }
  }

  function onKey({ key, shiftKey }) {
    const stride = shiftKey ? STRIDE : 1;
    if (key === "ArrowLeft") step(-stride);
    else if (key === "ArrowRight") step(stride);
    else if (key === "Home") goTo(1);
    else if (key === "End") goTo(null);
    else if (key.toLowerCase() === "n") find(shiftKey);
    else if (JUMPS.has(key.toLowerCase()))
      jump(JUMPS.get(key.toLowerCase()), shiftKey ? "previous" : "next");
    else return false;
    return true;
  }

  function moveTo(wanted, lastSeq, follows) {
    seq = wanted;
    last = lastSeq;
    slider.max = typed.max = last;
    slider.value = seq;
    if (document.activeElement !== typed) typed.value = seq;
    fill(total, `of ${count(last)}`);
    if (follows && document.activeElement === latest) slider.focus();
    latest.disabled = follows;
  }

  function show(snapshot) {
    neighbours = snapshot.neighbours;
    fill(event, h("b", snapshot.type), " ", h("span.muted", date(snapshot.time)));
    for (const { kind, previous, next } of jumps) {
      previous.disabled = !neighbours?.[kind].previous;
      next.disabled = !neighbours?.[kind].next;
    }
  }

  const element = h(
    "div.scrubber",
    slider,
    h(
      "div.transport",
      h("button", { "aria-label": "Previous event", onclick: () => step(-1) }, "←"),
      h("button", { "aria-label": "Next event", onclick: () => step(1) }, "→"),
      typed,
      total,
      latest,
      event,
      jumps.map(({ kind, previous, next }) => h("span.jump", previous, kind, next)),
      searchInput,
      h("button", { onclick: onFork, ...NEEDS }, "Fork here…"),
    ),
  );
  return { element, moveTo, show, onKey, setText: (text) => (searchInput.value = text) };
}
