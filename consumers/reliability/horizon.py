"""Time horizons: the task length at which an agent has a given chance of success.

`docs/horizon.md` describes the method."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np

from agent_journal.consumers.reliability.fit import (
    Array,
    ConstantHazard,
    Curve,
    GammaHazards,
    Logistic,
    TaskCounts,
    Weighting,
    fit,
    log_losses,
)
from agent_journal.consumers.reliability.trials import Trial, Unit
from agent_journal.schemas.values import finite

LEVELS = {"h50": 0.5, "h80": 0.8, "h99": 0.99}
RATIO = "h80_over_h50"
RUNS_MIN = 10
CONFIDENCE = 0.95
# A fit is rejected if its held-out loss exceeds the best one's by this many standard errors.
REJECTED_AT = 2.0
# With fewer tasks, held-out loss shows which curve overfits, and not which has the wrong shape.
TASKS_TO_REJECT_MIN = 30
PASS_KS = (1, 2, 4, 8)
TO_READ_EACH = 3
SURPRISING_CHANCE = 0.25
CHEAP_SHARE = 0.1
CHEAP_PEERS_MIN = 5

Json = dict[str, Any]


@dataclass(frozen=True)
class Method:
    """How to fit the curves. The defaults follow METR's method."""

    weighting: Weighting = "invsqrt"
    regularization: float = 1e-5
    resamples: int = 1000
    doubling_days: float | None = None


@dataclass(frozen=True)
class Fit:
    """One curve, as fitted to one agent."""

    curve: Curve
    theta: Array
    held_out_losses: Array
    """The weighted log loss on each task, when that task was left out of the fit."""
    estimates: dict[str, float | None]
    """Each of `LEVELS`, and `RATIO`."""
    intervals: dict[str, list[float | None]]
    """An end is None where the resamples set no bound."""

    @property
    def held_out_log_loss(self) -> float:
        return float(self.held_out_losses.sum())

    def chance(self, lengths: Array) -> Array:
        return np.exp(self.curve.log_chance(self.theta[None], lengths)[0][0])


@dataclass
class HorizonReport:
    """One agent's fits, the logistic one first. If there are none, `explanation` says why."""

    agent: str
    unit: Unit
    trials: list[Trial]
    tasks: TaskCounts
    method: Method
    fits: list[Fit] = field(default_factory=list)
    explanation: str | None = None

    @property
    def best(self) -> Fit | None:
        """The fit that best predicts the tasks that were left out."""
        return min(self.fits, key=lambda fitted: fitted.held_out_log_loss, default=None)

    def supports(self, fitted: Fit) -> bool:
        """Whether chance could explain why this fit predicts worse than the best one."""
        assert self.best is not None
        if len(self.tasks) < TASKS_TO_REJECT_MIN:
            return True
        excess = fitted.held_out_losses - self.best.held_out_losses
        standard_error = math.sqrt(len(excess)) * excess.std()
        # Two curves that nearly coincide differ by little, however consistently.
        negligible = 1 / len(self.trials)
        return bool(excess.sum() <= max(REJECTED_AT * standard_error, negligible))

    def extrapolated(self, fitted: Fit) -> list[str]:
        """The horizons that lie outside the lengths that were tried."""
        least = self.tasks.lengths.min()
        most = self.tasks.lengths.max()
        horizons = ((level, fitted.estimates[level]) for level in LEVELS)
        return [level for level, length in horizons if length and not least <= length <= most]

    def as_json(self) -> Json:
        return {
            "agent": self.agent,
            **self._horizons(self.fits[0] if self.fits else None),
            "explanation": self.explanation,
            "unit": self.unit,
            "runs": len(self.trials),
            "successes": int(self.tasks.wins.sum()),
            "tasks": len(self.tasks),
            "families": len(self.tasks.family_sizes),
            "shortest": float(self.tasks.lengths.min()),
            "longest": float(self.tasks.lengths.max()),
            "pass_k": {str(k): pass_k(self.tasks, k) for k in PASS_KS},
            "cost_per_success_usd": cost_per_success(self.trials),
            "best_fit": self.best and self.best.curve.name,
            "fits": {
                fitted.curve.name: self._horizons(fitted)
                | {
                    "held_out_log_loss": fitted.held_out_log_loss,
                    "supported": self.supports(fitted),
                }
                | fitted.curve.parameters(fitted.theta)
                for fitted in self.fits
            },
            "read": to_read(self.trials, self.fits[0] if self.fits else None),
        }

    def _horizons(self, fitted: Fit | None) -> Json:
        estimates = fitted.estimates if fitted else {}
        days = self.method.doubling_days
        h50 = estimates.get("h50")
        stricter = {k: estimates.get(k) for k in ("h80", "h99")}
        return {
            **{
                f"{level}_{unit}": estimates.get(level) if unit == self.unit else None
                for unit in ("minutes", "steps")
                for level in LEVELS
            },
            RATIO: estimates.get(RATIO),
            "intervals": fitted.intervals if fitted else {},
            "extrapolated": self.extrapolated(fitted) if fitted else [],
            "lag_days": {
                level: lag_days(h50, length, days) if h50 and length and days else None
                for level, length in stricter.items()
            },
        }


def by_agent(trials: Iterable[Trial]) -> dict[str, list[Trial]]:
    """Minutes and steps cannot share a curve, so an agent with both gets two groups."""
    groups: dict[tuple[str, str], list[Trial]] = defaultdict(list)
    for trial in trials:
        groups[trial.agent, trial.unit].append(trial)
    return {
        f"{agent} (steps)" if unit == "steps" and (agent, "minutes") in groups else agent: group
        for (agent, unit), group in sorted(groups.items())
    }


def measure(agent: str, trials: list[Trial], method: Method) -> HorizonReport:
    """The same trials always give the same report: the resamples have a fixed seed."""
    tasks = TaskCounts(trials, method.weighting)
    report = HorizonReport(
        agent, trials[0].unit, trials, tasks, method, explanation=_why_no_fit(tasks)
    )
    if report.explanation:
        return report
    logistic = Logistic(method.regularization)
    totals = tasks.totals()
    if (slope := fit(logistic, *totals)[0, 1]) > Logistic.FLAT:
        report.explanation = (
            f"Success does not fall as tasks get longer (the slope is {round(slope, 3) + 0:+.3f})."
        )
        return report
    random = np.random.default_rng(0)
    resamples = tasks.resampled(method.resamples, random) if method.resamples else None
    for curve in (logistic, ConstantHazard(), GammaHazards()):
        theta = fit(curve, *totals)
        estimates = {name: _known(each[0]) for name, each in _estimates(curve, theta).items()}
        intervals = _intervals(curve, theta[0], *resamples) if resamples else {}
        report.fits.append(Fit(curve, theta[0], _held_out(curve, tasks), estimates, intervals))
    if None in report.fits[0].estimates.values():
        report.explanation = "Success falls too slowly with length to place every horizon."
    return report


def lag_days(h50: float, stricter: float, doubling_days: float) -> float:
    """How long the stricter horizon takes to reach today's h50, if all double at one pace."""
    return doubling_days * (math.log2(h50) - math.log2(stricter))


def pass_k(tasks: TaskCounts, k: int) -> float | None:
    """The chance that k runs of a task all succeed, over the tasks with at least k runs."""
    counts = zip(tasks.wins.tolist(), tasks.runs.tolist(), strict=True)
    chances = [math.comb(wins, k) / math.comb(runs, k) for wins, runs in counts if runs >= k]
    return sum(chances) / len(chances) if chances else None


def cost_per_success(trials: Sequence[Trial]) -> float | None:
    """The cost of all runs divided by the successes. Runs of unknown cost are left out."""
    priced = [trial for trial in trials if trial.cost_usd is not None]
    successes = sum(trial.succeeded for trial in priced)
    return finite(sum(trial.cost_usd or 0 for trial in priced) / successes) if successes else None


def to_read(trials: Sequence[Trial], fitted: Fit | None) -> list[Json]:
    """A few runs of each suspicious kind, as a score can be gamed and a grader can be wrong."""
    trials = sorted(trials, key=lambda trial: (trial.name, trial.succeeded))
    kinds = [[(trial, trial.suspicion) for trial in trials if trial.suspicion], _too_cheap(trials)]
    if fitted:
        chances = fitted.chance(np.array([trial.length for trial in trials], dtype=float))
        for succeeded, verb, odds in ((True, "passed", chances), (False, "failed", 1 - chances)):
            kinds.append(
                [
                    (trials[index], f"{verb}, {odds[index]:.0%} likely by the logistic fit")
                    for index in np.argsort(odds, kind="stable")
                    if trials[index].succeeded == succeeded and odds[index] < SURPRISING_CHANCE
                ]
            )
    return [{"run": trial.name, "why": why} for kind in kinds for trial, why in kind[:TO_READ_EACH]]


def _too_cheap(trials: Sequence[Trial]) -> list[tuple[Trial, str]]:
    """A shortcut shows as a success that cost far less than others of about its length."""
    peers: dict[int, list[tuple[float, Trial]]] = defaultdict(list)
    for trial in trials:
        if trial.succeeded and trial.cost_usd is not None:
            peers[round(math.log2(trial.length))].append((trial.cost_usd, trial))
    shares = [
        (cost / usual, trial)
        for group in peers.values()
        if len(group) >= CHEAP_PEERS_MIN and (usual := median(cost for cost, _ in group)) > 0
        for cost, trial in group
    ]
    return [
        (trial, f"passed at {share:.0%} of the usual cost for its length")
        for share, trial in sorted(shares, key=lambda pair: pair[0])
        if share < CHEAP_SHARE
    ]


def _why_no_fit(tasks: TaskCounts) -> str | None:
    runs = tasks.runs.sum()
    wins = tasks.wins.sum()
    if runs < RUNS_MIN:
        return f"Too few runs: a fit needs {RUNS_MIN}, and there are {runs}."
    if wins == runs:
        return "Every run succeeded, so the horizon lies beyond these tasks: add longer ones."
    if wins == 0:
        return "Every run failed, so the horizon lies below these tasks: add shorter ones."
    if np.ptp(tasks.lengths) == 0:
        return "Every task has the same length, so there is no curve: add other lengths."
    return None


def _estimates(curve: Curve, theta: Array) -> dict[str, Array]:
    horizons = {level: curve.horizon(theta, success) for level, success in LEVELS.items()}
    with np.errstate(invalid="ignore", divide="ignore"):
        # Where both are 0 or infinite the curve is flat, and the ratio tends to 0.
        return horizons | {RATIO: np.nan_to_num(horizons["h80"] / horizons["h50"], nan=0.0)}


def _intervals(
    curve: Curve, theta: Array, lengths: Array, wins: Array, losses: Array
) -> dict[str, list[float | None]]:
    """A resample with no horizon counts as 0 or infinite: dropping it would narrow the interval."""
    estimates = _estimates(curve, fit(curve, lengths, wins, losses, start=theta))
    for level in LEVELS:
        estimates[level][losses.sum(axis=1) == 0] = np.inf
        estimates[level][wins.sum(axis=1) == 0] = 0
    ends = [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
    return {
        name: [_known(end) for end in np.quantile(each, ends, method="inverted_cdf")]
        for name, each in estimates.items()
    }


def _held_out(curve: Curve, tasks: TaskCounts) -> Array:
    """Each task's weighted log loss, under a fit that left out its fold."""
    held_out = tasks.folds()
    theta = fit(curve, *tasks.totals(1 - held_out))
    wins = held_out * tasks.run_weight * tasks.wins
    losses = held_out * tasks.run_weight * (tasks.runs - tasks.wins)
    return log_losses(curve, theta, tasks.lengths, wins, losses).sum(axis=0)


def _known(length: float) -> float | None:
    return float(length) if 0 < length < math.inf else None
