"""`rl-plugins report`: write the HTML report, and print its summary."""

from pathlib import Path

from rl_plugins.report.groups import compare_groups, group_logs
from rl_plugins.report.logs import read_logs
from rl_plugins.report.outputs import write_page
from rl_plugins.report.page import (
    collect_notes,
    format_finding_title,
    format_table_row,
    group_findings_by_kind,
)


def run_command(runs: list[Path], out: Path) -> None:
    """Write the report of the logs under `runs` to `out`, and print each group's metrics and findings."""
    logs, lines = read_logs(runs), []
    write_page(logs, out)
    for group in (groups := group_logs(logs)):
        lines += [
            group.name,
            "  "
            + ", ".join(f"{name} {value}" for name, value in format_table_row(group, logs).items() if value),
        ]
        for findings in group_findings_by_kind(group).values():
            _, first = findings[0]
            lines += [f"  {format_finding_title(group, findings)}. {first.evidence}", f"    {first.advice}"]
        lines += [f"  {note}" for note in collect_notes(group)]
    lines += [omission for log in logs for omission in log.omissions]
    for line in [*lines, *compare_groups(groups), f"Wrote {out}"]:
        line = line.replace("−", "-")
        print(line if line.isprintable() else ascii(line))
