"""Store small runs of the installed release, with its files and its names, as a test fixture.

python tools/store_released_runs.py tests/released/COMMIT.zip
"""

import ast
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jitrl
from jitrl.suite import find_script

TESTS = Path(__file__).resolve().parent.parent / "tests"
TINY = "--num-envs 2 --num-steps 8 --hidden-sizes 8 --eval-episodes 3 --keep-checkpoints 1"
PENDULUM = """--env-id Pendulum-v1 --env-kwargs '{"max_episode_steps": 20}'"""
NESTED = """--env-kwargs '{"observations": "nested", "actions": "lopsided"}'"""
LEARNING = "--total-timesteps 256 --log-every-steps 64 --learning-rate 0.02"
RUNS = {
    "ppo": f"ppo {PENDULUM}",
    "dppo": f"dppo {PENDULUM} --num-quantiles 4 --risk-measure wang --risk-range -1 1",
    "sac": f"sac {PENDULUM} --learning-starts 32 --batch-size 8 --buffer-size 512",
    "dict": f"ppo --env-id tiny_envs:Spaces-v0 {NESTED}",
}
SUITE = """\
algorithms = ["sac", "ppo"]
env_ids = ["Pendulum-v1"]
seeds = [1, 2]
total_timesteps = 2048
env_kwargs = { max_episode_steps = 20 }
algorithm.sac = { learning_starts = 32, batch_size = 8, buffer_size = 512 }

[flags]
num_envs = 2
num_steps = 8
hidden_sizes = [8]
eval_episodes = 3
keep_checkpoints = 1
log_every_steps = 256
checkpoint_every_seconds = 0
"""


def store_unfinished_grid() -> None:
    """One run finished, one interrupted and two waiting."""
    Path("grid.toml").write_text(SUITE)
    command = [sys.executable, "-m", "jitrl", "run", "--suite", "grid.toml", "--out", "grid"]
    with subprocess.Popen(command) as driver:
        while not list(Path("grid").glob("*/ppo/seed_1/checkpoints/*.npz")):
            time.sleep(0.01)
        driver.send_signal(signal.SIGINT)


def public_names(package: Path) -> dict[str, dict[str, list[str]]]:
    """By module, each function with its parameters and each class with its fields."""
    modules: dict[str, dict[str, list[str]]] = {}
    for path in sorted(package.rglob("[a-z]*.py")) + sorted(package.rglob("__init__.py")):
        parts = path.relative_to(package).with_suffix("").parts
        names = modules[".".join(["jitrl", *parts]).removesuffix(".__init__")] = {}
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef):
                names[node.name] = [argument.arg for argument in node.args.args]
            elif isinstance(node, ast.ClassDef):
                fields = [line for line in node.body if isinstance(line, ast.AnnAssign)]
                names[node.name] = [ast.unparse(field.target) for field in fields]
    return modules


def store(archive: Path) -> None:
    os.environ["PYTHONPATH"] = str(TESTS)
    for name in ("ppo", "dppo", "sac"):
        shutil.copy(find_script(name, Path()), f"{name}.py")
    for folder, call in RUNS.items():
        name, *flags = shlex.split(f"{call} {TINY} {LEARNING} --run-dir {folder}")
        subprocess.run([sys.executable, f"{name}.py", *flags], check=True)
    store_unfinished_grid()
    Path("names.json").write_text(json.dumps(public_names(Path(jitrl.__file__).parent)))
    for path in list(Path().rglob("events.*")):  # Their names hold the machine's.
        path.unlink()
    shutil.make_archive(str(archive.with_suffix("")), "zip")


if __name__ == "__main__":
    destination = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as home:
        os.chdir(home)
        store(destination)
