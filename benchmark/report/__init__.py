"""`jitrl report`: from run folders to tables, figures and one page."""

import itertools
from pathlib import Path

from ..errors import nearest, require, warn
from ..tables import Rows, print_table, to_csv, to_markdown
from .aggregate import Comparison
from .comparison_figures import draw_comparison, draw_sweeps
from .conditions import condition_summary, condition_table, conditions_of
from .curves import curve_rows, curves_of
from .figures import draw_all
from .latex import to_latex
from .loading import find_runs, group_runs
from .page import across_environments, make_page, under_other_conditions
from .published import in_brief, published_rows
from .scales import read_references
from .summary import KNOWN_TARGETS, readable_rows, run_rows, summarise

INTERVALS = "with a 95% interval, which is approximate with fewer than 10 seeds."


def for_a_paper(table: Rows) -> Rows:
    """Without the columns that are empty, and those that are notes for the reader of the page."""
    kept = [
        key for key in table[0] if key not in ("Published", "Note") and any(r[key] for r in table)
    ]
    return [
        {key: str(row[key]).replace(", few seeds: approximate", "") for key in kept}
        for row in table
    ]


def write_report(
    folders: list[Path],
    out: Path,
    targets: dict[str, float],
    baseline: str | None = None,
    reference: Path | None = None,
) -> None:
    """`targets` holds target returns by environment, and under "" the one for all others."""
    runs = find_runs(folders)
    groups = group_runs(runs)
    env_ids = sorted({group.env_id for group in groups})
    for env_id in filter(None, targets):
        require(env_id in env_ids, f"No run is on {env_id}. Nearest: {nearest(env_id, env_ids)}.")
    defaults = dict.fromkeys(env_ids, targets[""]) if "" in targets else KNOWN_TARGETS
    summaries = [summarise(group, (defaults | targets).get(group.env_id)) for group in groups]
    table, by_run = readable_rows(summaries), run_rows(groups)
    published = published_rows(groups, summaries)
    if published:
        table = [row | {"Published": in_brief(g)} for row, g in zip(table, groups, strict=True)]
    unfinished = [row for row in by_run if row["status"] != "finished"]
    comparison = Comparison(
        groups, read_references(reference, env_ids) if reference else {}, baseline
    )
    conditions = [each for group in groups for each in conditions_of(group)]
    across, changed = comparison.table(), condition_table(conditions)
    by_env = itertools.groupby(groups, lambda group: group.env_id)
    curves = [curve for _, part in by_env for curve in curves_of(list(part))] + comparison.curves

    out.mkdir(parents=True, exist_ok=True)
    sections = across_environments(comparison, draw_comparison(comparison, out))
    sections += under_other_conditions(changed, draw_sweeps(conditions, out))
    tables = [table, *[across] * (len(comparison.scales) > 1), *[changed] * bool(changed)]
    paper = [
        {key: row[key] for key in ("Environment", "Algorithm", "Seeds", "Final return")}
        for row in table
    ]
    files = {
        "summary.csv": to_csv(summaries + [condition_summary(each) for each in conditions]),
        "runs.csv": to_csv(by_run),
        "published.csv": to_csv(published),
        "aggregate.csv": to_csv(comparison.rows()),
        "curves.csv": to_csv(curve_rows(curves)),
        "summary.md": "\n".join(map(to_markdown, tables)),
        "summary.tex": to_latex(
            for_a_paper(paper), f"The interquartile mean over seeds, {INTERVALS}"
        ),
        "aggregate.tex": to_latex(across, f"Normalised scores, each {INTERVALS}"),
        "index.html": make_page(table, draw_all(groups, out), unfinished, published, sections),
    }
    if changed:
        files["conditions.tex"] = to_latex(for_a_paper(changed), f"Means over seeds, {INTERVALS}")
    for name, text in files.items():
        (out / name).write_text(text, encoding="utf-8")
    for each in tables:
        print_table(each)
        print()
    for variant in (each for each in comparison.variants if each.missing and each.scores):
        lacking = ", ".join(variant.missing)
        warn(f"{variant.label} is not compared across environments: it has no result on {lacking}.")
    print(f"{len(runs)} runs, {len(unfinished)} of them unfinished. Open {out / 'index.html'}")
