"""Reports as text and as HTML."""

import base64
import math
from collections import Counter
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING

from ...viz.style import Table as Columns
from ...viz.style import html_element, png

if TYPE_CHECKING:
    from .checks import Check, Report, Table

Rows = Sequence[Sequence[str]]

#: Figures are slow to draw, and the first few tell the story.
MAX_FIGURES = 3
VERDICT_STYLES = {
    "pass": "background:#d8f0df;color:#14532d",
    "fail": "background:#fbdcd9;color:#7f1d1d;font-weight:bold",
    "unsupported": "background:#e7e7e7;color:#333",
    "inconclusive": "background:#fdf0c8;color:#713f12",
}
DRIFT = "End-to-end drift, as a share of each tensor's largest value (shown, not judged)"


def _number(value: float, digits: str = ".1e") -> str:
    return "" if math.isnan(value) else format(value, digits)


def _margin(value: float) -> str:
    return "exact" if value == math.inf else _number(value, ",.0f" if 100 <= value < 1e6 else ".3g")


def _check_rows(checks: Sequence["Check"]) -> Rows:
    rows = [["tensor", "verdict", "error", "bound", "margin", "kernel", ""]]
    checks = [c for c in checks if not (c.way and c.passed)]
    for c in checks:
        rows += [[c.name, c.verdict, _number(c.error), _number(c.bound), _margin(c.margin), c.kernel]]
        rows[-1] += ["; ".join(c.remarks)]
    return rows if any(c.kernel for c in checks) else [row[:5] + row[6:] for row in rows]


def _case_rows(table: "Table") -> Rows:
    rows = [["case", "verdict", "margin", "kernel", ""]]
    for row in table.rows:
        why = [
            c.note if c.verdict == "unsupported" else c.name for c in row.checks if c.verdict == row.verdict
        ]
        remark = "" if row.passed else ", ".join(list(dict.fromkeys(why))[:4])
        rows += [[row.title, row.verdict, _margin(row.margin), row.kernel, remark]]
    return rows


def _drift_rows(report: "Report") -> Rows:
    return [["tensor", "drift"], *[[name, f"{value:.1e}"] for name, value in report.drift.items()]]


def _subtitle(report: "Report") -> str:
    return "; ".join(filter(None, [report.kernel, report.method]))


def _other_ways(report: "Report") -> str:
    """The passes that the table leaves out."""
    spoiled = {check.way for check in report if not check.passed}
    ways = dict.fromkeys(check.way for check in report if check.way and check.way not in spoiled)
    return f"Also right when run: {', '.join(ways)}" if ways else ""


def _smallest(report: "Report") -> str:
    return "Smallest failing shapes: " + ", ".join(
        f"{name} {shape}" for name, shape in report.smallest.items()
    )


def _totals(table: "Table") -> str:
    totals = ", ".join(f"{count} {verdict}" for verdict, count in table.counts.most_common())
    owners = Counter(row.kernel.partition(":")[0] for row in table.rows if row.passed and row.kernel)
    shares = " and ".join(f"{owner} in {count}" for owner, count in owners.most_common())
    return f"{totals}; the kernel that passed was from {shares}" if len(owners) > 1 else totals


def _aligned(rows: Rows) -> list[str]:
    return [f"  {line}" for line in Columns(rows[0], rows[1:]).splitlines()]


def report_text(report: "Report", failures_only: bool = False) -> str:
    lines = [f"{report.title}: {report.verdict}" + (f" ({text})" if (text := _subtitle(report)) else "")]
    lines += _aligned(_check_rows(report.failures if failures_only else report.checks))
    lines += filter(None, [_other_ways(report), *report.notes])
    if report.drift:
        lines += [f"{DRIFT}:", *_aligned(_drift_rows(report))]
    if report.inputs:
        lines += [_smallest(report)]
    if report.reproducer:
        one_line = "\n" not in report.reproducer
        lines += [f"To repeat it: {report.reproducer if one_line else 'print(report.reproducer)'}"]
    return "\n".join(lines)


def table_text(table: "Table") -> str:
    details = [f"\n{report_text(row, failures_only=True)}" for row in table.failures]
    summary = f"\n{table.title}: {table.verdict} ({_totals(table)})"
    return "\n".join([*_aligned(_case_rows(table)), *details, summary])


def _cell(text: str, tag: str = "td", verdict: bool = False) -> str:
    colours = VERDICT_STYLES.get(text, "") if verdict else ""
    return html_element(tag, text, colours)


def _grid(rows: Rows) -> str:
    head = "".join(_cell(text, "th") for text in rows[0])
    body = ["".join(_cell(text, verdict=i == 1) for i, text in enumerate(row)) for row in rows[1:]]
    return f"<table><tr>{head}</tr>{''.join(f'<tr>{row}</tr>' for row in body)}</table>"


def _heading(title: str, verdict: str, subtitle: str) -> str:
    badge = f'<span style="padding:2px 8px;{VERDICT_STYLES[verdict]}">{verdict}</span>'
    return f"<p><b>{escape(title)}</b> {badge} <small>{escape(subtitle)}</small></p>"


def _folded(summary: str, body: str) -> str:
    return f"<details><summary>{escape(summary)}</summary>{body}</details>"


def _block(parts: Sequence[str]) -> str:
    """The classes keep MathJax away from dollar signs in names."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _figure(check: "Check") -> str:
    source = f"data:image/png;base64,{base64.b64encode(png(check.plot())).decode()}"
    return f'<div><img style="max-width:100%" alt="errors of {escape(check.name)}" src="{source}"></div>'


def report_html(report: "Report", figures: int = MAX_FIGURES) -> str:
    parts = [_heading(report.title, report.verdict, _subtitle(report)), _grid(_check_rows(report.checks))]
    notes = "<br>".join(map(escape, filter(None, [_other_ways(report), *report.notes])))
    parts += [f"<p><small>{notes}</small></p>"]
    drawable = [check for check in report.checks if check.expected is not None or check.sweep]
    shown = [check for check in drawable if not check.passed] or sorted(drawable, key=lambda c: c.margin)[:1]
    parts += map(_figure, shown[:figures])
    if report.drift:
        parts += [_folded(f"{DRIFT}: at most {max(report.drift.values()):.1e}", _grid(_drift_rows(report)))]
    if report.reproducer:
        summary = _smallest(report) if report.inputs else "To repeat it"
        parts += [_folded(summary, f"<pre>{escape(report.reproducer)}</pre>")]
    return _block(parts)


def table_html(table: "Table") -> str:
    failures = sorted(table.failures, key=lambda row: not row.inputs)  # those that were looked into, first
    details = [report_html(row, figures=int(i < MAX_FIGURES)) for i, row in enumerate(failures)]
    heading = _heading(table.title, table.verdict, _totals(table))
    return _block([heading, _grid(_case_rows(table)), *details])


def page(title: str, body: str, environment: dict[str, str]) -> str:
    head = f'<meta charset="utf-8"><title>{escape(title)}</title>'
    footer = _grid([["environment", ""], *[[key, str(value)] for key, value in environment.items()]])
    body = f'<body style="font-family:sans-serif">{body}<hr>{footer}</body>'
    return f'<!doctype html><html lang="en">{head}{body}</html>'
