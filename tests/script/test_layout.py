"""The shape of the package."""

import ast
import graphlib
import importlib.util
import subprocess
import sys

from helpers import ROOT, jitrl
from jitrl import __version__


def import_graph():
    """Map each module to those of the package that it imports, inside functions too."""
    folder = ROOT / "benchmark"
    paths = {
        ".".join(["jitrl", *path.relative_to(folder).with_suffix("").parts]): path
        for path in folder.rglob("*.py")
    }
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                base = importlib.util.resolve_name(relative, name.rpartition(".")[0])
                graph[name] |= {
                    base,
                    *(f"{base}.{each.name}" for each in node.names),
                } & paths.keys()
    return graph


def test_no_modules_and_no_folders_import_each_other_in_a_cycle():
    modules = import_graph()
    folders = {}
    for name, imported in modules.items():
        own = name.split(".")[1]
        folders.setdefault(own, set()).update({each.split(".")[1] for each in imported} - {own})
    assert "plugins" in folders["policy"]
    for graph in (modules, folders):
        assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_the_driver_and_the_report_import_neither_jax_nor_an_algorithm():
    program = "import sys, jitrl.cli, jitrl.driver.grid, jitrl.report.writing; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "jitrl.report.loading" in loaded and not {"jax", "jitrl.algos"} & set(loaded)


def test_the_version_is_printed_and_heads_the_changelog(capsys):
    assert jitrl("--version") == 0
    assert capsys.readouterr().out == f"jitrl {__version__}\n"
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert changelog.split("\n## ")[1].startswith(__version__)
