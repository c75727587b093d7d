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

ROOT = Path(__file__).parent.parent


def runtime(path):
    return Path(path).read_text().split("# Runtime: the same text in every algorithm file")[1]


def test_the_runtime_is_the_same_in_every_file():
    copies = {runtime(algorithm.__file__) for algorithm in ALGORITHMS.values()}
    assert len(copies) == 1, "Edit it in ppo.py, and run: python tools/sync_runtime.py"


def test_syncing_copies_the_runtime_and_nothing_else():
    folder = Path(shutil.copytree(ROOT / "algos", "algos"))
    before = (folder / "sac.py").read_text()
    (folder / "ppo.py").write_text("# above\n" + (folder / "ppo.py").read_text() + "# below\n")
    subprocess.run([sys.executable, ROOT / "tools" / "sync_runtime.py", folder], check=True)
    assert (folder / "sac.py").read_text() == before + "# below\n"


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
