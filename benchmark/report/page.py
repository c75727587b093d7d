"""The report as one HTML file, with its pictures inside it."""

import base64
import html
from pathlib import Path

from .aggregate import Comparison
from .style import Pictures
from .tables import Rows, to_html

HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>jitrl report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: white;
       max-width: 75rem; margin: 2rem auto; padding: 0 1rem }
table { display: block; overflow-x: auto; border-collapse: collapse;
        font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: 0.3rem 1.2rem 0.3rem 0; border-bottom: 1px solid #ddd }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(19rem, 1fr));
           gap: 1rem; align-items: start; margin: 1rem 0 }
img { width: 100% }
p { max-width: 50rem; color: #555 }
</style>
<h1>jitrl report</h1>
"""

METHOD = """<p><b>Final return</b> is each final policy's mean evaluation return, taken over the
finished seeds: their mean up to 5 seeds, and their interquartile mean from 6, with a 95% t
interval. It is marked approximate below 10 seeds, where no method can allow for an outcome that
has not come up, such as one seed in five failing. One seed gets no interval. <b>Time to target</b>
is the median time from launch until an evaluation first reached the target, without the time of
earlier evaluations. Other logged values are means over seeds, with 95% t intervals. Curves have
the same centre as the final return, and run from where all seeds have begun to where half have
ended. A seed that has ended keeps its last value. A hollow mark is a run's only evaluation.</p>
"""

ACROSS = """<p>After Agarwal et al., 2021, with every environment weighing the same. Intervals come
from a stratified bootstrap, widened for the number of seeds; that of the median is the roughest.
The probability of improvement{over} has Newcombe's interval. A variant is compared only if it has a
result on every environment. Returns are normalised as follows.</p>
"""

CONDITIONS = """<p>Means over seeds, with 95% t intervals, from <code>jitrl evaluate</code>. Every
policy played episodes from the same seeds. The worst tenth is the mean of a policy's worst
episodes.</p>
"""

PUBLISHED = """<h2>Beside published scores</h2>
<p>These are for orientation, and were not measured on equal terms. Compare the steps and
the task's version.
Scores on dm_control come from another build of the simulator than envpool's.</p>
"""


def image(description: str, path: Path) -> str:
    source = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    return f'<img alt="{html.escape(description)}" src="{source}">'


def grid(pictures: Pictures) -> str:
    return f'<div class="figures">{"".join(map(image, pictures, pictures.values()))}</div>'


def across_environments(comparison: Comparison, pictures: Pictures) -> list[str]:
    if not comparison.scales:
        return []
    over = f" over <b>{html.escape(comparison.baseline.label)}</b>" if comparison.baseline else ""
    parts = ["<h2>Across environments</h2>", to_html(comparison.table()), ACROSS.format(over=over)]
    return [*parts, to_html(comparison.scale_rows()), grid(pictures)]


def under_other_conditions(table: Rows, pictures: Pictures) -> list[str]:
    parts = ["<h2>Under other conditions</h2>", to_html(table), CONDITIONS] if table else []
    return [*parts, grid(pictures)] if pictures else parts


def make_page(
    table: Rows,
    by_environment: dict[str, Pictures],
    unfinished: Rows,
    published: Rows,
    sections: list[str],
) -> str:
    parts = [HEAD, to_html(table), METHOD]
    for env_id, pictures in by_environment.items():
        parts += [f"<h2>{html.escape(env_id)}</h2>", grid(pictures)]
    parts += sections
    if unfinished:
        keys = ("env_id", "algorithm", "seed", "status", "ending", "folder")
        rows = [{key: row[key] for key in keys} for row in unfinished]
        parts += ["<h2>Runs that have not finished</h2>", to_html(rows)]
    if published:
        rows = [{key.replace("_", " "): cell for key, cell in row.items()} for row in published]
        parts += [PUBLISHED, to_html(rows)]
    return "\n".join([*parts, "</html>\n"])
