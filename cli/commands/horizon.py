"""Estimate the task length that each agent completes reliably."""

from pathlib import Path
from typing import Any

import click

from agent_journal.cli import output
from agent_journal.cli.options import (
    TEXT,
    Number,
    journal_option,
    json_option,
    label_option,
    pass_score_option,
)
from agent_journal.cli.output import figure
from agent_journal.cli.resources import current_view, open_store
from agent_journal.consumers.reliability.trials import (
    EXTRAPOLATION_MAX,
    TrialSet,
    look_alikes,
    normalized,
    read_trials,
)
from agent_journal.consumers.reliability.view import Reliability, trials_in
from agent_journal.schemas.errors import UsageError
from agent_journal.schemas.extras import needing

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
LEVELS = ("h50", "h80", "h99")

Row = dict[str, Any]
FLAT = "Success hardly changes with length in these runs, so they give no horizon."


@click.command()
@click.argument("file", metavar="[FILE.csv]", type=click.Path(path_type=Path), required=False)
@click.option(
    "--agent", "agents", type=TEXT, metavar="NAME", multiple=True, help="Only these, in detail."
)
@label_option("Only runs with this label. May be repeated.")
@click.option("--by", metavar="LABEL", help="Compare by this label, or by `model`, not by agent.")
@pass_score_option
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="A PNG, SVG or PDF.")
@click.option(
    "--doubling-days",
    type=Number(0, 1e6),
    help="If horizons double this often, say how far h80 and h99 lag behind h50.",
)
@click.option(
    "--resamples",
    type=click.IntRange(0, 100_000),
    default=1000,
    show_default=True,
    help="For the intervals; 0 leaves them out.",
)
@click.option(
    "--weighting",
    type=click.Choice(["invsqrt", "equal"]),
    default="invsqrt",
    show_default=True,
    help="Weight a family by the square root of its size, or weight all tasks equally.",
)
@click.option(
    "--regularization",
    type=Number(0, 1e6, closed=True),
    default=1e-5,
    show_default=True,
    help="The penalty on the logistic slope.",
)
@json_option
@journal_option
def command(
    file: Path | None,
    agents: tuple[str, ...],
    labels: dict[str, str],
    by: str | None,
    pass_score: float,
    plot: Path | None,
    as_json: bool,
    **method: Any,
) -> None:
    """Fit each agent's chance of success against the length of its tasks.

    It reads the runs that have the labels task, family, and minutes (a person's) or steps; or a
    CSV file with METR's columns: alias, task_id, task_family, human_minutes, score_binarized.
    """
    if file and (labels or by):
        raise click.UsageError("--label and --by choose among a journal's runs, not a file's rows.")
    if plot and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise click.UsageError(f"End the plot's name in one of {', '.join(PLOT_SUFFIXES)}.")
    with needing("horizon", "horizon"):
        from agent_journal.consumers.reliability.horizon import Method, by_agent, measure

    sample = read_trials(file, pass_score) if file else _from_journal(labels, by, pass_score)
    groups = by_agent(sample.trials)
    agents = tuple(map(normalized, agents))
    _warn_of_look_alikes(sample)
    if agents and (unknown := [name for name in agents if name not in groups]):
        known = ", ".join(list(groups)[:20]) or "none"
        raise UsageError(f"No agent is named {unknown[0]}. Those with runs to measure: {known}.")
    for remark, count in sample.remarks.items():
        output.echo(f"{count:,} run(s) {remark}.", err=True)
    if file and not groups:
        raise UsageError(f"{file} has no row with a length and a score: fill in its rows.")
    if not groups:
        output.echo("Nothing to measure: label runs with task, family and minutes.", err=True)
        return

    names, reports = list(dict.fromkeys(agents) or groups), []
    with output.progress_bar("Fitting") as update:
        for name in names:
            update(len(reports), len(names))
            reports.append(measure(name, groups[name], Method(**method)))
    rows = [report.as_json() for report in reports]
    if as_json:
        output.print_json(rows)
    else:
        _print(rows, in_full=bool(agents) or len(rows) == 1)
    if plot:
        with needing("horizon", "The plot"):
            from agent_journal.consumers.reliability.plot import save_plot
        save_plot(reports, plot)
        output.echo(f"The plot is in {plot}", err=True)


def _warn_of_look_alikes(sample: TrialSet) -> None:
    trials = sample.trials
    names = {
        "agents": (trial.agent for trial in trials),
        "tasks": (trial.task for trial in trials),
        "families": (trial.family for trial in trials if trial.family != trial.task),
    }
    for kind, found in names.items():
        if groups := look_alikes(found):
            spellings = " and ".join(ascii(name[:100]) for name in groups[0][:3])
            more = f", as do {len(groups) - 1:,} more such group(s)" if len(groups) > 1 else ""
            output.echo(
                f"The {kind} {spellings} look alike but count separately{more}: if they are the "
                "same, spell them the same.",
                err=True,
                fg="yellow",
            )


def _from_journal(labels: dict[str, str], by: str | None, pass_score: float) -> TrialSet:
    with current_view(Reliability(), open_store()) as db:
        return trials_in(db, labels, by, pass_score)


def _print(rows: list[Row], in_full: bool) -> None:
    if in_full:
        for row in rows:
            _print_agent(row)
    else:
        _print_comparison(rows)
    if any(row["fits"] for row in rows):
        output.echo(
            "h80 is the length of task that succeeds 80% of the time, with its 95% interval.\n"
            "* is extrapolated: no task was that short or that long.",
            dim=True,
        )
    if not in_full:
        output.echo("--agent NAME adds the other fits, pass^k and the runs to read.", dim=True)


def _print_comparison(rows: list[Row]) -> None:
    """Each agent's best fit. The logistic h50 is the figure that METR's method gives."""
    rows = sorted(rows, key=lambda row: (row["unit"], -(_best(row)[f"h50_{row['unit']}"] or 0)))
    lags = any(_best(row)["lag_days"]["h80"] for row in rows)
    headers = ["~AGENT", ">PASSED", "UNIT", "BEST FIT", "H50", "H80", "H99", ">H80/H50"]
    headers += [">LOGISTIC H50", ">$/SUCCESS", *(["H80, H99 LAG"] if lags else [])]
    table = [
        [
            row["agent"],
            f"{row['successes']:,}/{row['runs']:,}",
            row["unit"],
            row["best_fit"] and _title(row["best_fit"]) + " +" * bool(_rivals(row)),
            *(_horizon(row, _best(row), level, interval=level != "h99") for level in LEVELS),
            _ratio(_best(row), interval=False),
            _horizon(row, row, "h50", interval=False),
            output.dollars(row["cost_per_success_usd"]),
            *([_lags(_best(row))] if lags else []),
        ]
        for row in rows
    ]
    output.print_table(output.table(headers, table))
    click.echo()
    for row in rows:
        if remark := row["explanation"] or (_is_flat(row) and FLAT):
            output.echo(f"{output.one_line(row['agent'])}: {remark}")
    if any(map(_rivals, rows)):
        output.echo(
            "+ means that the data support another fit too, whose h99 may differ.", dim=True
        )


def _print_agent(row: Row) -> None:
    output.echo(output.one_line(row["agent"]), bold=True)
    output.echo(
        f"{row['successes']:,} of {row['runs']:,} runs passed, on {row['tasks']:,} tasks in "
        f"{row['families']:,} families. Lengths are in {row['unit']}."
    )
    chances = (f"pass^{k} {p:.0%}" for k, p in row["pass_k"].items() if p is not None)
    cost = row["cost_per_success_usd"]
    output.echo(", ".join([*chances, *([f"{output.dollars(cost)} a success"] if cost else [])]))
    if row["explanation"]:
        output.echo(row["explanation"], fg="yellow")
    if row["fits"]:
        click.echo()
        _print_conclusion(row)
        click.echo()
        _print_fits(row)
    if row["read"]:
        click.echo()
        reading = [(each["run"], each["why"]) for each in row["read"]]
        output.print_table(output.table(["READ THIS RUN", "~WHY"], reading))
    click.echo()


def _print_conclusion(row: Row) -> None:
    best = _best(row)
    if _is_flat(row):
        output.echo(f"Best fit: {_title(row['best_fit'])}. {FLAT}", bold=True)
        return
    horizons = ", ".join(f"{level} {_horizon(row, best, level, False)}" for level in LEVELS)
    output.echo(f"Best fit: {_title(row['best_fit'])}, with {horizons} {row['unit']}.", bold=True)
    for name in _rivals(row):
        h99 = _horizon(row, row["fits"][name], "h99", interval=False)
        output.echo(f"The data also support the {_title(name)} fit, whose h99 is {h99}.")
    if "h50" in best["intervals"] and None in _bounds(best, "h50", *_shown_range(row)):
        output.echo("These runs are too few to bound h50: add tasks and families.", fg="yellow")


def _print_fits(row: Row) -> None:
    lags = _best(row)["lag_days"]["h80"] is not None
    headers = ["FIT", "SUPPORT", "HELD-OUT LOSS", "H50", "H80", "H99", "H80/H50"]
    table = [
        [
            _title(name),
            "best" if name == row["best_fit"] else "plausible" if fit["supported"] else "rejected",
            f"{fit['held_out_log_loss']:.4f}",
            *(_horizon(row, fit, level) for level in LEVELS),
            _ratio(fit),
            *([_lags(fit)] if lags else []),
        ]
        for name, fit in sorted(row["fits"].items(), key=lambda each: each[1]["held_out_log_loss"])
    ]
    output.print_table(output.table([*headers, *(["H80, H99 LAG"] if lags else [])], table))


def _best(row: Row) -> Row:
    """With no fit, the row itself has the same keys, all null."""
    return row["fits"].get(row["best_fit"], row)


def _is_flat(row: Row) -> bool:
    """Whether the best fit puts h50 so far from every task that it is not a figure to quote."""
    least, most = _shown_range(row)
    h50 = _best(row)[f"h50_{row['unit']}"]
    return h50 is not None and not least <= h50 <= most


def _rivals(row: Row) -> list[str]:
    return [name for name, fit in row["fits"].items() if fit["supported"] and fit is not _best(row)]


def _title(fit: str) -> str:
    return fit.replace("_", " ")


def _shown_range(row: Row) -> tuple[float, float]:
    return row["shortest"] / EXTRAPOLATION_MAX, row["longest"] * EXTRAPOLATION_MAX


def _horizon(row: Row, fit: Row, level: str, interval: bool = True) -> str:
    if (length := fit[f"{level}_{row['unit']}"]) is None:
        return output.UNKNOWN
    shown = _within(length, *_shown_range(row)) + "*" * (level in fit["extrapolated"])
    return shown + (_interval(fit, level, *_shown_range(row)) if interval else "")


def _ratio(fit: Row, interval: bool = True) -> str:
    if (ratio := fit["h80_over_h50"]) is None:
        return output.UNKNOWN
    limits = (1 / EXTRAPOLATION_MAX, 1)
    return _within(ratio, *limits) + (_interval(fit, "h80_over_h50", *limits) if interval else "")


def _within(number: float, least: float, most: float) -> str:
    if number < least:
        return f"<{figure(least)}"
    return f">{figure(most)}" if number > most else figure(number)


def _bounds(fit: Row, name: str, least: float, most: float) -> list[float | None]:
    """The ends of an interval. One beyond the range that is shown is not a useful bound."""
    low, high = fit["intervals"][name]
    return [low if low and low >= least else None, high if high and high <= most else None]


def _interval(fit: Row, name: str, least: float, most: float) -> str:
    if name not in fit["intervals"]:
        return ""
    match [end and _within(end, least, most) for end in _bounds(fit, name, least, most)]:
        case [None, None]:
            return " (no bounds)"
        case [None, high]:
            return f" (at most {high})"
        case [low, None]:
            return f" (at least {low})"
        case [low, high] if low == high:
            return ""
        case ends:
            return f" ({ends[0]} to {ends[1]})"


def _lags(fit: Row) -> str | None:
    days = [f"{each:,.0f}" for each in fit["lag_days"].values() if each is not None]
    return f"{', '.join(days)} days" if days else None
