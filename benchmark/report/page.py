"""The report as one HTML file, with its pictures inside it."""

import base64
import html
from pathlib import Path

from ..tables import Rows, to_html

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
img { max-width: 100%; margin-top: 2rem }
p { max-width: 50rem; color: #555 }
</style>
<h1>jitrl report</h1>
"""

METHOD = """<p><b>Final return</b> is the interquartile mean, over finished seeds, of each final
policy's mean evaluation return, with a 95% bootstrap interval. With fewer than about five seeds the
interval is too narrow. <b>Time to target</b> is the median time from launch until an evaluation, or
the mean of recent training episodes, first reached the target. Curves use the same mean and
interval, as far as half of the seeds have come.</p>
"""

PUBLISHED = """<h2>Beside published scores</h2>
<p>These are landmarks, and no contest on equal terms: compare the steps and the task's version.
Scores on dm_control come from another build of the simulator than envpool's.</p>
"""


def make_page(
    table: Rows, pictures: dict[str, Path], unfinished: Rows, published: Rows | None = None
) -> str:
    parts = [HEAD, to_html(table), METHOD]
    if unfinished:
        keys = ("env_id", "algorithm", "seed", "status", "ending", "folder")
        rows = [{key: row[key] for key in keys} for row in unfinished]
        parts += ["<h2>Runs that have not finished</h2>", to_html(rows)]
    if published:
        rows = [{key.replace("_", " "): cell for key, cell in row.items()} for row in published]
        parts += [PUBLISHED, to_html(rows)]
    for env_id, path in pictures.items():
        source = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
        parts.append(f'<img alt="Learning curves on {html.escape(env_id)}" src="{source}">')
    return "\n".join([*parts, "</html>\n"])
