"""`jitrl report`: from run folders to tables, figures and one page."""

from pathlib import Path

from ..errors import nearest, require
from ..tables import print_table, to_csv, to_markdown
from .figures import draw_all
from .loading import find_runs, group_runs
from .page import make_page
from .published import in_brief, published_rows
from .summary import KNOWN_TARGETS, readable_rows, run_rows, summarise


def write_report(folders: list[Path], out: Path, targets: dict[str, float]) -> None:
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

    out.mkdir(parents=True, exist_ok=True)
    pictures = draw_all(groups, out)
    for name, text in {
        "summary.csv": to_csv(summaries),
        "runs.csv": to_csv(by_run),
        "published.csv": to_csv(published),
        "summary.md": to_markdown(table),
        "index.html": make_page(table, pictures, unfinished, published),
    }.items():
        (out / name).write_text(text, encoding="utf-8")
    print_table(table)
    print(f"{len(runs)} runs, {len(unfinished)} of them unfinished. Open {out / 'index.html'}")
