"""Rendering the report as one self-contained HTML page, from templates/page.html.jinja."""

import base64
import io
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from rl_plugins.report.curves import ACTION_SHARES, EVALUATION, Log
from rl_plugins.report.findings import (
    ENTROPY,
    REDUCTION,
    RETURN_KEYS,
    RULES,
    Finding,
    compute_median,
    describe_skipped_checks,
    detect_findings,
    format_number,
)
from rl_plugins.report.groups import Group, compare_groups, estimate_mean, group_logs
from rl_plugins.report.plots import (
    PANELS,
    Colour,
    draw_action_shares,
    draw_panel,
    get_panel_title,
    has_data,
    make_palette,
)

KEY_BY_COLUMN = {
    "Entropy": ENTROPY,
    "Predicted": "calibration/predicted",
    "Realised": "calibration/realised",
    "Variance removed": REDUCTION,
}
MAX_EVIDENCE_CHARTS = 12  # Later findings get no chart of their own.
MAX_SHARE_CHARTS = 4  # With more runs, the charts of each run's action shares are omitted.
SHARES_TITLE = "Shares of the actions"
GENERATOR = "rl-plugins report"
SIGNATURE = f'<meta name="generator" content="{GENERATOR}">'  # identifies a file as a report

type RunFindings = list[tuple[Log, Finding]]  # the runs of a group that have one kind of finding


class Chart(NamedTuple):
    title: str
    data_url: str
    caption: str = ""


class TableRow(NamedTuple):
    name: str
    colour: str
    cells: dict[str, str]
    finding_kinds: list[str]
    has_skipped_checks: bool
    notes: list[str]


class Table(NamedTuple):
    columns: list[str]
    rows: list[TableRow]


class FindingSection(NamedTuple):
    """One kind of finding in one group. `finding` and `chart` are those of the first run in `run_names`."""

    title: str
    colour: str
    run_names: list[str]
    finding: Finding
    chart: Chart | None


class GroupResult(NamedTuple):
    group: Group
    colour: Colour
    findings_by_kind: dict[str, RunFindings]


def render_page(logs: Sequence[Log]) -> str:
    """Return the HTML of the report on `logs`."""
    groups = group_logs(logs)
    palette = make_palette(len(groups))
    results = [
        GroupResult(group, colour, group_findings_by_kind(group))
        for group, colour in zip(groups, palette, strict=True)
    ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rl_plugins.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html.jinja").render(
        generator=GENERATOR,
        group_table=_make_table(results),
        run_table=_make_table(_split_into_runs(results)) if len(groups) < len(logs) else None,
        omissions=[omission for log in logs for omission in log.omissions],
        is_normalized=any(log.has_normalized_rewards for log in logs),
        comparisons=compare_groups(groups),
        finding_sections=_make_finding_sections(results),
        has_returns=all(map(_has_returns, logs)),
        charts=_make_charts(logs, groups, palette),
    )


def format_table_row(group: Group, all_logs: Sequence[Log]) -> dict[str, str]:
    """Return the cells of `group` by column, in the table of `all_logs`. Unlogged metrics are empty."""
    row = {"Runs": str(len(group.logs)) if len(group.logs) > 1 else ""}
    row["Timesteps"] = f"{max(log.steps for log in group.logs):,.0f}"
    scores_by_column = {"Final return": group.scores}
    if any(EVALUATION in log.curves for log in all_logs):
        scores_by_column = {"Evaluation return": group.evaluation_scores, "Training return": group.scores}
    for column, scores in scores_by_column.items():
        coverage = f" in {len(scores)} of {len(group.logs)} runs" if len(scores) < len(group.logs) else ""
        row[column] = f"{estimate_mean(scores)}{coverage}" if scores else ""
    for column, key in KEY_BY_COLUMN.items():
        logs = [log for log in group.logs if key in log.curves]
        if key in (REDUCTION, ENTROPY):
            row[column] = _format_mean([compute_median(log, key) for log in logs], decimals=2)
            continue
        for suffix, is_normalized in (("", False), (" (normalised)", True)):
            values = [compute_median(log, key) for log in logs if log.has_normalized_rewards == is_normalized]
            row[column + suffix] = _format_mean(values)
    return row


def _format_mean(values: list[float], decimals: int | None = None) -> str:
    if not values:
        return ""
    mean = sum(values) / len(values)
    return format_number(mean if decimals is None else round(mean, decimals) + 0.0)


def group_findings_by_kind(group: Group) -> dict[str, RunFindings]:
    """Detect the findings of each run in `group`, and return them by kind, in the order of RULES."""
    findings_by_kind: dict[str, RunFindings] = {kind: [] for kind in ("crashed", *RULES)}
    for log in group.logs:
        for finding in detect_findings(log):
            findings_by_kind[finding.kind].append((log, finding))
    return {kind: findings for kind, findings in findings_by_kind.items() if findings}


def format_finding_title(group: Group, findings: RunFindings) -> str:
    return findings[0][1].title + (
        f" in {len(findings)} of {len(group.logs)} runs" if len(group.logs) > 1 else ""
    )


def collect_notes(group: Group) -> list[str]:
    """Return the distinct notes of `group`. A note that applies to only some runs names them."""
    names_by_note: dict[str, list[str]] = {}
    for log in group.logs:
        for note in dict.fromkeys((*describe_skipped_checks(log), *log.notes)):
            names_by_note.setdefault(note, []).append(log.name)
    return [
        note + (f" ({', '.join(names)})" if len(names) < len(group.logs) else "")
        for note, names in names_by_note.items()
    ]


def _has_returns(log: Log) -> bool:
    return any(len(log.curves[key].steps) > 1 for key in log.curves.keys() & RETURN_KEYS)


def _split_into_runs(results: Sequence[GroupResult]) -> list[GroupResult]:
    """Return a result for each run, in the colour of its group."""
    runs = [(Group(log.name, [log]), result.colour) for result in results for log in result.group.logs]
    return [GroupResult(run, colour, group_findings_by_kind(run)) for run, colour in runs]


def _make_table(results: Sequence[GroupResult]) -> Table:
    """Return a table with a row for each result, without the columns that are empty in every row."""
    logs = [log for result in results for log in result.group.logs]
    rows = [
        TableRow(
            name=group.name,
            colour=to_hex(colour),
            cells=format_table_row(group, logs),
            finding_kinds=list(findings_by_kind),
            has_skipped_checks=any(map(describe_skipped_checks, group.logs)),
            notes=collect_notes(group),
        )
        for group, colour, findings_by_kind in results
    ]
    return Table([column for column in rows[0].cells if any(row.cells[column] for row in rows)], rows)


def _make_finding_sections(results: Sequence[GroupResult]) -> list[FindingSection]:
    sections: list[FindingSection] = []
    for group, colour, findings_by_kind in results:
        for findings in findings_by_kind.values():
            first_log, finding = findings[0]
            has_chart = len(sections) < MAX_EVIDENCE_CHARTS
            sections.append(
                FindingSection(
                    title=format_finding_title(group, findings),
                    colour=to_hex(colour),
                    run_names=[log.name for log, _ in findings],
                    finding=finding,
                    chart=_make_evidence_chart(first_log, finding.panel, colour) if has_chart else None,
                )
            )
    return sections


def _make_evidence_chart(log: Log, panel: str, colour: Colour) -> Chart | None:
    """Return `panel` for one run, or None if `log` has no data for it."""
    if panel == "actions" and log.curves.keys() & ACTION_SHARES:
        return Chart(SHARES_TITLE, _render_data_url(draw_action_shares, log))
    if not has_data(panel, [log]):
        return None
    data_url = _render_data_url(draw_panel, panel, [Group(log.name, [log])], [colour])
    return Chart(get_panel_title(panel, [log]), data_url)


def _make_charts(logs: Sequence[Log], groups: Sequence[Group], palette: Sequence[Colour]) -> list[Chart]:
    """Return a chart for each panel with data. Each run's action shares follow the first three."""
    charts = [
        Chart(get_panel_title(name, logs), _render_data_url(draw_panel, name, groups, palette), panel.caption)
        for name, panel in PANELS.items()
        if has_data(name, logs)
    ]
    if len(logs) <= MAX_SHARE_CHARTS:
        charts[3:3] = [
            Chart(f"{SHARES_TITLE}: {log.name}", _render_data_url(draw_action_shares, log))
            for log in logs
            if log.curves.keys() & ACTION_SHARES
        ]
    return charts


def _render_data_url[*Args](draw: Callable[[Axes, *Args], None], *args: *Args) -> str:
    """Call `draw(axes, *args)` on a new figure, and return the figure as an SVG data URL."""
    figure, svg = Figure(figsize=(5.6, 3.1)), io.BytesIO()
    draw(figure.add_axes((0.12, 0.15, 0.85, 0.76)), *args)
    # A fixed salt and no date make the output reproducible.
    with matplotlib.rc_context({"svg.hashsalt": "rl-plugins"}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
