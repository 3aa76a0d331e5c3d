// The conversation up to the chosen seq. It decides which entries are shown, and what is in view.

import { h, highlight } from "./dom.js";
import { entry, fold } from "./entries.js";
import { count } from "./format.js";
import { lazyList } from "./lazy-list.js";

const WINDOW = 30;
const MORE = 100;
const WINDOW_MAX = 2000;
const EXPANDED_MAX = 5;
const NEAR_END_PX = 80;
const MARGIN_PX = 8;

export function transcript(runId, { goTo, onChange, showRequest }) {
  let size = WINDOW;
  let expanded = [];
  let snapshot = null;
  let run = null;
  let held = null;
  let wasRequested = false;
  const list = h("ol.entries");
  const earlier = h("button.earlier", { hidden: true, onclick: showEarlier });
  const element = h(
    "section.card.transcript",
    { "aria-label": "Conversation", tabindex: 0, "data-scrolls": true },
    earlier,
    list,
  );
  const actions = { runId, goTo, showRequest, toggleLength };
  const entries = lazyList(element, list, draw);
  element.addEventListener("scroll", () => held && show(held, run));

  function draw(item) {
    const node = item.folded ? fold(item, actions) : entry(item, actions);
    if (item.find) highlight(node, item.find);
    return node;
  }

  function showEarlier() {
    if (size + MORE > WINDOW_MAX) {
      size = WINDOW;
      return goTo(snapshot.entries[0].seq);
    }
    size += MORE;
    wasRequested = true;
    onChange();
  }

  function toggleLength(seq) {
    const others = expanded.filter((each) => each !== seq);
    expanded = expanded.includes(seq) ? others : [...others, seq].slice(-EXPANDED_MAX);
    wasRequested = true;
    onChange();
  }

  function show(next, outline) {
    run = outline;
    const fromEnd = element.scrollHeight - element.scrollTop;
    const wasAtEnd = fromEnd - element.clientHeight < NEAR_END_PX;
    const hasMoved = next.seq !== snapshot?.seq || next.find !== snapshot.find;
    const isReading = !wasAtEnd && next.follows && snapshot?.follows;
    // Hold back updates while the user has scrolled up in a live run, so that the text stays put.
    held = isReading && hasMoved && !wasRequested ? next : null;
    if (held) return;
    wasRequested = false;
    const hasGrown = next.entries[0]?.seq < snapshot?.entries[0]?.seq;
    snapshot = next;
    if (document.activeElement === earlier && next.earlier_entries === 0) element.focus();
    earlier.hidden = next.earlier_entries === 0;
    const number = next.earlier_entries == null ? "" : ` (${count(next.earlier_entries)})`;
    earlier.textContent = `Show earlier${number}`;
    const items = itemsOf(next, run);
    if (hasMoved && !isReading) return showCurrent(items);
    entries.showAll(items);
    if (hasGrown) element.scrollTop = element.scrollHeight - fromEnd;
  }

  /** Scroll to the end, unless that would hide the start of what the event changed. */
  function showCurrent(items) {
    const first = items.findIndex((item) => item.isChosen);
    entries.showEnd(items, first < 0 ? 0 : items.length - first);
    const current = snapshot.follows ? null : list.querySelector("[aria-current]");
    element.scrollTop = current ? current.offsetTop - MARGIN_PX : element.scrollHeight;
  }

  /** Bring the chosen event, or the text that was found in it, onto the screen. */
  function reveal() {
    const found = list.querySelector("mark");
    const current = list.querySelector("[aria-current]") ?? list.lastChild;
    if (found) found.scrollIntoView({ block: "center" });
    else if (current?.getBoundingClientRect().bottom > innerHeight) element.scrollIntoView();
  }

  return { element, show, reveal, wanted: () => ({ entries: size, long: expanded }) };
}

/** The entries to draw. Adjacent bookkeeping becomes one item, which is open if it is chosen. */
function itemsOf({ entries, find, follows }, { children }) {
  const items = [];
  for (const each of entries) {
    const isChosen = !follows && (each.current || each.calls.some((call) => call.current));
    const task = children.find((child) => child.run_id === each.run_id)?.task;
    const marks = { isChosen, find: (isChosen || each.alarms.length > 0) && find };
    const last = items.at(-1);
    if (!each.folded || each.alarms.length) items.push({ ...each, ...marks, task, folded: null });
    else if (!last?.folded) items.push({ folded: [each], ...marks });
    else Object.assign(last, { folded: [...last.folded, each] }, isChosen && marks);
  }
  return items;
}
