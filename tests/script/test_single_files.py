import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import ALGORITHMS, ROOT, SMALL, kwargs, read

pytestmark = pytest.mark.slow

WITHOUT_JITRL = """
import runpy, sys
sys.modules["jitrl"] = None
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_header_lists_the_project_s_dependencies(name):
    header = Path(ALGORITHMS[name].__file__).read_text().split("# ///")[1].removeprefix(" script")
    listed = tomllib.loads(re.sub("^# ", "", header, flags=re.MULTILINE))["dependencies"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert listed == project[: project.index("matplotlib")]


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_lone_copy_trains_resumes_tracks_and_films_with_no_jitrl(name):
    def alone(flags):
        command = [sys.executable, "-c", WITHOUT_JITRL, "copy_of_it.py", *shlex.split(flags)]
        return subprocess.check_output(command, env=os.environ | {"PYTHONPATH": ""}, text=True)

    shutil.copy(ALGORITHMS[name].__file__, "copy_of_it.py")
    task = f"--env-id Pendulum-v1 {kwargs(max_episode_steps=10)}"
    alone(f"{SMALL[name]} {task} --total-timesteps 64 --track")
    (folder,) = Path("runs").iterdir()
    if name == "ppo":  # The rest is the same text in each file.
        alone(f"--resume {folder} --total-timesteps 96")
        assert read(folder / "result.json")["env_steps"] == 96
        watched = json.loads(alone(f"--watch {folder} --capture-video").splitlines()[-1])
        assert watched["eval_returns"] == read(folder / "result.json")["eval_returns"]
        assert next(folder.glob("videos/*.mp4")).stat().st_size > 1000
    assert b"eval/return" in sorted(folder.glob("wandb/offline-run-*/*.wandb"))[-1].read_bytes()


def test_that_block_of_jitrl_works():
    Path("needy.py").write_text("import jitrl.errors")
    assert subprocess.run([sys.executable, "-c", WITHOUT_JITRL, "needy.py"]).returncode == 1
