// The heading of a run: where it stands, its commands, and what was sent but is not applied yet.

import { workerHint } from "./attention.js";
import * as commands from "./commands.js";
import { oneLine, runLink, runPill, runSummary, since } from "./components.js";
import { h } from "./dom.js";
import { plural } from "./format.js";
import { queryOf } from "./route.js";

const FIELDS = [
  ...["status", "reason", "outcome", "needs_worker", "silent", "owner", "stop", "wakes_at"],
  ...["agent", "goal", "labels", "parent", "forks", "started_at", "unreadable", "detail"],
  ...["pending", "unapplied", "inbox", "journal_flag"],
];
const RELATIONS = {
  fork: "forked from",
  child: "child of",
  continues: "continues",
  copy: "copies history from",
};
const RESUMABLE = ["operator", "stuck", "check_in", "error"];
const UNAPPLIED_SHOWN = 4;

/** The part of a run that the heading shows. It is redrawn only when that changes. */
export const headingOf = (run) => ({
  ...Object.fromEntries(FIELDS.map((key) => [key, run[key]])),
  isLoading: Boolean(run.reading),
});

export function runHead(runId, run, onSent) {
  const { parent } = run;
  const labels = Object.entries(run.labels).map((pair) => pair.join("="));
  const forks = `#/${queryOf({ forks_of: runId })}`;
  const compare = parent?.relation === "fork" ? "Compare with the original" : "Compare…";
  return [
    h(
      "div.title",
      h("h1.mono", runId),
      runPill(run),
      h("span.muted", run.agent, run.started_at && [" · started ", since(run.started_at)]),
      parent &&
        h(
          "span.muted",
          `${RELATIONS[parent.relation] ?? "from"} `,
          runLink(parent.run_id, parent.seq, ".parent"),
        ),
      run.forks.length > 0 && h("a", { href: forks }, plural(run.forks.length, "fork")),
      h("a", { href: `#/compare/${runId}` }, compare),
      labels.map((label) =>
        h("a.chip", { href: `#/${queryOf({ label })}`, title: label, tabindex: -1 }, label),
      ),
    ),
    buttons(runId, run, onSent),
    run.goal.text && h("p.goal.line", { title: run.goal.text.slice(0, 1000) }, run.goal.text),
    run.unreadable.slice(0, 3).map((place) => h("p.problem", `Could not read ${place}.`)),
    waiting(run),
  ];
}

function buttons(runId, run, onSent) {
  if (run.status === "finished" || run.stop === "abort" || run.stop === "undo") return null;
  const button = (command, label) => h("button", { onclick: () => command(runId, onSent) }, label);
  const isHeld = run.inbox.some((item) => !item.waits_for && RESUMABLE.includes(item.kind));
  const canResume = isHeld || (run.stop === "pause" && run.reason !== "budget");
  const isStopped = run.stop === "pause" || (run.status === "paused" && run.inbox.length > 0);
  return h(
    "div.buttons",
    commands.NEEDS,
    button(commands.sendMessage, "Message…"),
    button(commands.changeBudget, "Budget…"),
    // Which of the two applies is known only once the run's last events are loaded.
    !run.isLoading && [
      canResume && button(commands.resumeRun, "Resume"),
      !isStopped && button(commands.pauseRun, "Pause"),
    ],
    button(commands.abortRun, "Abort…"),
  );
}

/** What was sent to the run and has had no effect yet, and whether a worker is there for it. */
function waiting(run) {
  const hasWorker = run.status === "running" && !run.silent;
  const more = run.unapplied.length - UNAPPLIED_SHOWN;
  if (!run.needs_worker && !run.unapplied.length)
    return (run.wakes_at || run.reason === "event") && h("p.muted", runSummary(run));
  const lines = run.unapplied
    .slice(-UNAPPLIED_SHOWN)
    .map(({ words, detail, time }) =>
      h(
        "p.line",
        h("b", words),
        " ",
        h("span.muted", since(time)),
        detail && `: ${oneLine(detail)}`,
      ),
    );
  const nothingYet = lines.length > 0 && "Nothing has run yet. ";
  const noWorker = run.silent ? `${runSummary(run)} ` : "No worker has taken this run. ";
  return h(
    "div.pending",
    { role: "status" },
    more > 0 && h("p.muted", `${more} earlier, and:`),
    lines,
    h(
      "p.muted",
      hasWorker
        ? "Its worker will apply this before its next step."
        : [nothingYet, noWorker, workerHint(run.journal_flag)],
    ),
  );
}
