"""Store small runs of the installed release, with its files, as a test fixture.

python tools/store_released_runs.py tests/released/COMMIT.zip
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jitrl.script.module import find_script

TESTS = Path(__file__).resolve().parent.parent / "tests" / "support"
TINY = "--num-envs 2 --num-steps 8 --hidden-sizes 8 --eval-episodes 3 --keep-checkpoints 1"
PENDULUM = """--env-id Pendulum-v1 --env-kwargs '{"max_episode_steps": 20}'"""
NESTED = """--env-kwargs '{"observations": "nested", "actions": "lopsided"}'"""
LEARNING = "--total-timesteps 256 --log-every-steps 64 --learning-rate 0.02"
REPLAY = "--learning-starts 32 --batch-size 8 --buffer-size 512"
RUNS = {
    "ppo": f"ppo {PENDULUM}",
    "dppo": f"dppo {PENDULUM} --num-quantiles 4 --risk-measure wang --risk-range -1 1",
    "sac": f"sac {PENDULUM} {REPLAY}",
    "dqn": f"dqn --env-id CartPole-v1 {REPLAY}",
    "dict": f"ppo --env-id tiny_envs:Spaces-v0 {NESTED}",
    "recurrent": f"ppo_recurrent {PENDULUM} --memory-size 4 --num-minibatches 2",
    "masked": "ppo --env-id rich_envs:Gate",
    "cameras": "ppo --env-id rich_envs:Studio --actor-keys camera joints --frame-stack 2",
    "hindsight": f"sac --env-id rich_envs:Line {REPLAY}",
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


def store(archive: Path) -> None:
    os.environ["PYTHONPATH"] = str(TESTS)
    for name in ("ppo", "dppo", "sac", "ppo_recurrent"):
        shutil.copy(find_script(name, Path()), f"{name}.py")
    for folder, call in RUNS.items():
        name, *flags = shlex.split(f"{call} {TINY} {LEARNING} --run-dir {folder}")
        subprocess.run([sys.executable, f"{name}.py", *flags], check=True)
    store_unfinished_grid()
    for path in Path().rglob("origin.txt"):  # It holds a path on this machine.
        path.write_text(f"algos/{Path(path.read_text()).name}")
    for path in list(Path().rglob("events.*")):  # Their names hold the machine's.
        path.unlink()
    shutil.make_archive(str(archive.with_suffix("")), "zip")


if __name__ == "__main__":
    destination = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as home:
        os.chdir(home)
        store(destination)
