"""A whole report, from its folders of runs to its files."""

import itertools
import tempfile
from pathlib import Path

from ..errors import nearest_names, require, warn
from .aggregate import Comparison
from .comparison_figures import draw_comparison, draw_sweeps
from .conditions import condition_summary, condition_table, conditions_of
from .curves import curve_rows, curves_of, require_logged
from .figures import draw_all
from .grouping import group_runs
from .loading import find_runs
from .options import ReportOptions
from .page import across_environments, make_page, under_other_conditions
from .paper import aggregate_tex, conditions_tex, summary_tex
from .placing import place_files
from .published import in_brief, published_rows
from .scales import read_references
from .summary import readable_row, run_rows, summarise, target_for
from .tables import Rows, print_table, to_csv, to_markdown, without_empty_columns


class Report:
    """All that is computed from the runs."""

    def __init__(self, folders: list[Path], options: ReportOptions) -> None:
        self.options = options
        runs = find_runs(folders, options.metrics)
        require_logged(runs, options.metrics)
        self.groups = group_runs(runs, options.labels)
        by_env = itertools.groupby(self.groups, lambda group: group.env_id)
        self.by_env = {env_id: list(groups) for env_id, groups in by_env}
        for env_id in filter(None, options.targets):
            nearest = nearest_names(env_id, self.by_env)
            require(env_id in self.by_env, f"No run is on {env_id}. Nearest: {nearest}.")

        self.summaries = [
            summarise(each, target_for(each, options.targets)) for each in self.groups
        ]
        self.run_rows = run_rows(self.groups)
        self.unfinished = [row for row in self.run_rows if row["status"] != "finished"]
        self.published = published_rows(self.groups, self.summaries)
        self.conditions = [each for group in self.groups for each in conditions_of(group)]
        references = (
            read_references(options.reference, list(self.by_env)) if options.reference else {}
        )
        self.comparison = Comparison(self.groups, references, self.baseline())

    def baseline(self) -> str | None:
        """It may be named as it was before --labels."""
        name = self.options.baseline
        texts = [each.removeprefix(f"{name}=") for each in self.options.labels]
        return next((text for text in texts if text not in self.options.labels), name)

    def first_table(self) -> Rows:
        rows = [
            readable_row(group, summary) | {"Published": in_brief(group)}
            for group, summary in zip(self.groups, self.summaries, strict=True)
        ]
        return without_empty_columns(rows)

    def tables(self) -> list[Rows]:
        tables = [self.first_table()]
        if len(self.comparison.scales) > 1:
            tables.append(self.comparison.table())
        if self.conditions:
            tables.append(condition_table(self.conditions))
        return tables

    def texts(self) -> dict[str, str]:
        """By file name."""
        curves = []
        for groups in self.by_env.values():
            curves += curves_of(groups, self.options.metrics, self.options.band)
        texts = {
            "summary.csv": to_csv([*self.summaries, *map(condition_summary, self.conditions)]),
            "runs.csv": to_csv(self.run_rows),
            "published.csv": to_csv(self.published),
            "aggregate.csv": to_csv(self.comparison.rows()),
            "curves.csv": to_csv(curve_rows(curves + self.comparison.curves)),
            "summary.md": "\n".join(map(to_markdown, self.tables())),
            "summary.tex": summary_tex(self.groups, self.summaries),
            "aggregate.tex": aggregate_tex(self.comparison),
        }
        if self.conditions:
            texts["conditions.tex"] = conditions_tex(self.conditions)
        return texts

    def page(self, out: Path) -> str:
        """Its figures are also written to this folder."""
        sections = across_environments(self.comparison, draw_comparison(self.comparison, out))
        sweeps = draw_sweeps(self.conditions, out)
        sections += under_other_conditions(condition_table(self.conditions), sweeps)
        pictures = draw_all(self.by_env, out, self.options)
        return make_page(self.first_table(), pictures, self.unfinished, self.published, sections)


def write_report(folders: list[Path], out: Path, options: ReportOptions) -> None:
    report = Report(folders, options)
    with tempfile.TemporaryDirectory() as temporary:
        draft = Path(temporary)
        for name, text in (report.texts() | {"index.html": report.page(draft)}).items():
            (draft / name).write_text(text, encoding="utf-8")
        place_files(draft, out)
    for table in report.tables():
        print_table(table)
        print()
    for variant in report.comparison.variants:
        if variant.missing and variant.scores:
            lacking = ", ".join(variant.missing)
            warn(f"{variant.label} is not compared across environments: no result on {lacking}.")
    runs = len(report.run_rows)
    counts = f"{runs} {'run' if runs == 1 else 'runs'}, {len(report.unfinished)} unfinished."
    print(f"{counts} Open {out / 'index.html'}")
