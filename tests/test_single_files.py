import ast
import builtins
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import ALGORITHMS, SMALL, read
from jitrl.script.module import import_script

ROOT = Path(__file__).parent.parent


BANNER = "# Runtime: the same text in every algorithm file"


def halves(algorithm):
    above, below = Path(algorithm.__file__).read_text().split(BANNER)
    return above, BANNER + below


def test_the_vocabulary_and_the_runtime_are_the_same_in_every_file():
    copies = set()
    for above, below in map(halves, ALGORITHMS.values()):
        vocabulary = above[above.index("# ==== Vocabulary") : above.index("# ==== Algorithm")]
        copies.add((vocabulary, above[above.index("# The contract") :], below))
    assert len(copies) == 1, "Edit them in ppo.py, and run: python tools/sync_runtime.py"


def test_the_runtime_is_under_its_cap():
    assert len(halves(ALGORITHMS["ppo"])[1].splitlines()) < 1400


@pytest.mark.parametrize("name", ALGORITHMS)
def test_nothing_above_the_banner_needs_a_name_below_it(name):
    above = ast.parse(halves(ALGORITHMS[name])[0])
    Path("above.py").write_text(ast.unparse(above))
    known = {*vars(import_script(Path("above.py").absolute())), *vars(builtins)}
    used = {node.id for node in ast.walk(above) if isinstance(node, ast.Name)}
    assert not used & (vars(ALGORITHMS[name]).keys() - known)


def test_syncing_copies_the_shared_parts_and_nothing_else():
    folder = Path(shutil.copytree(ROOT / "algos", "algos"))
    before = (folder / "sac.py").read_text()
    changed = (folder / "ppo.py").read_text().replace("class EnvState", "class State")
    (folder / "ppo.py").write_text(f"# above\n{changed}# below\n")
    subprocess.run([sys.executable, ROOT / "tools" / "sync_runtime.py", folder], check=True)
    assert (folder / "sac.py").read_text() == before.replace(
        "class EnvState", "class State"
    ) + "# below\n"


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_header_lists_the_project_s_dependencies(name):
    header = Path(ALGORITHMS[name].__file__).read_text().split("# ///")[1].removeprefix(" script")
    listed = tomllib.loads(re.sub("^# ", "", header, flags=re.MULTILINE))["dependencies"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert listed == project[: project.index("matplotlib")]


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_file_trains_alone_and_its_policy_is_the_same_in_another_process(name, capsys):
    shutil.copy(ALGORITHMS[name].__file__, "copy_of_it.py")
    Path("jitrl.py").write_text("raise ImportError('an algorithm file stands alone')")
    flags = shlex.split(f"{SMALL[name]} --env-id Pendulum-v1 --total-timesteps 64")
    subprocess.run(
        [sys.executable, "copy_of_it.py", *flags], check=True, env=os.environ | {"PYTHONPATH": ""}
    )
    (folder,) = Path("runs").iterdir()
    assert ALGORITHMS[name].main(["--watch", str(folder)]) == 0
    assert str(read(folder / "result.json")["eval_returns"]) in capsys.readouterr().out
