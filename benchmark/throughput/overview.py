"""`jitrl speed`: time training, a loaded policy and each command, beside any peers."""

import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..driver.experiment import Experiment
from ..driver.flag_values import Flags
from ..driver.hardware import describe_processor, usable_cores
from ..driver.suite import make_plan
from ..errors import UsageError, require
from ..files import Record, write_atomically
from ..report.tables import Rows, print_table, to_markdown
from ..script.check_flags import describe_script, resolve_settings
from ..script.module import shipped_scripts
from .timing import MeasurementError, last_line, time_training

HEADING = "# Speed\n"
TASKS = {
    "envpool": "InvertedDoublePendulum-v4",
    "gymnasium": "Pendulum-v1",
    "jax": "BipedalWalker-v3",
}
SIZES: dict[str, Flags] = {
    "small": {"hidden_sizes": [64, 64]},
    "large": {"hidden_sizes": [256, 256], "batch_size": 256},
}
PEERS = {  # by algorithm, for envpool and Gymnasium
    "ppo": ("sb3_ppo", "sbx_ppo"),
    "sac": ("sb3_sac", "sbx_sac"),
    "dqn": ("sb3_dqn", "sbx_dqn"),
    "ppo_recurrent": ("sb3_recurrent_ppo",),
}
LIBRARIES = {"sb3": "sb3_contrib", "sbx": "sbx", "rejax": "rejax"}  # by the start of a peer's name
# A peer is given these from our run, so that a step is the same work for both.
SHARED_SETTINGS = (
    "num_envs",
    "num_steps",
    "num_minibatches",
    "update_epochs",
    "hidden_sizes",
    "activation",
    "memory_size",
    "batch_size",
    "updates_per_step",
    "policy_frequency",
    "learning_starts",
    "log_every_steps",
)
GRID = "--algorithms ppo --env-ids Pendulum-v1 --total-timesteps 4096 --out grid"
COMMANDS = {  # in an order in which each finds the files that it needs
    "--version": "--version",
    "run --dry-run": "run --suite smoke --dry-run",
    "run": f"run {GRID}",
    "report": "report grid",
    "evaluate": "evaluate grid",
    "export": "export grid/Pendulum-v1/ppo/seed_1",
    "bundle": "bundle my_ppo.py",
    "throughput": "throughput --algorithms ppo --num-envs 64 --repeats 1 --duration 0.2",
    "tune": "tune --algorithm ppo --env-ids Pendulum-v1 --total-timesteps 4096 --trials 1 "
    "--seeds 1 --search gamma=0.9,0.99 --out tuned",
}


class TrainingCase(NamedTuple):
    algorithm: str
    backend: str
    env_id: str
    size: str

    def peers(self) -> list[str]:
        """List the installed peers that can train this."""
        names = PEERS.get(self.algorithm, ())
        if self.backend == "jax":
            names = ("rejax_ppo",) if self.algorithm == "ppo" else ()
        if self.size == "CNN":
            names = ("sb3_ppo",)
        return [name for name in names if importlib.util.find_spec(LIBRARIES[name.split("_")[0]])]


def training_cases() -> Iterator[TrainingCase]:
    """DPPO and recurrent PPO share PPO's layers, so they are timed at one size."""
    for algorithm in ("ppo", "sac", "dppo", "ppo_recurrent"):
        for backend, env_id in TASKS.items():
            for size in SIZES if algorithm in ("ppo", "sac") else ["small"]:
                yield TrainingCase(algorithm, backend, env_id, size)
    for size in SIZES:
        yield TrainingCase("dqn", "envpool", "Acrobot-v1", size)
    yield TrainingCase("ppo", "envpool", "Pong-v5", "CNN")


def plan_experiment(name: str, case: TrainingCase, flags: Flags) -> Experiment:
    """Plan an endless run, with those of the flags that its script has."""
    known = describe_script(shipped_scripts()[name]).flags
    flags = flags | {"env_backend": case.backend, "total_timesteps": 10**15, "eval_episodes": 1}
    axes = {"algorithms": [name], "env_ids": [case.env_id]}
    usable = {key: value for key, value in flags.items() if key in known and value != []}
    return make_plan(None, axes, usable).experiments[0]


def time_training_case(case: TrainingCase, seconds: float) -> Record:
    flags = SIZES.get(case.size, {}) | {"learning_starts": 256, "log_every_steps": 256}
    experiment = plan_experiment(case.algorithm, case, flags)
    ours = time_training(experiment, seconds)
    rate = ours["training_steps_per_second"]
    row = {"Steps/s": f"{rate:,.0f}", "First update": f"{ours['first_row_seconds']:.1f} s"}

    (settings,) = resolve_settings([experiment.command()])
    shared = {name: settings[name] for name in SHARED_SETTINGS if name in settings}
    if case.size == "CNN":
        shared["torch_threads"] = len(usable_cores())  # Large layers gain from every core.
    theirs = {}
    for peer in case.peers():
        theirs[peer] = time_training(plan_experiment(peer, case, shared), seconds)
    if theirs:
        fastest = max(theirs, key=lambda peer: theirs[peer]["training_steps_per_second"])
        peer_rate = theirs[fastest]["training_steps_per_second"]
        row |= {
            "Fastest peer": fastest,
            "Its steps/s": f"{peer_rate:,.0f}",
            "Its first update": f"{theirs[fastest]['first_row_seconds']:.1f} s",
            "Ratio of rates": f"{rate / peer_rate:.1f}x",
        }
    return row


def time_all_training(words: list[str], seconds: float) -> Rows:
    rows = []
    for case in training_cases():
        if set(words) <= set(case):
            print("Timing", *case, flush=True)
            row = dict(zip(("Algorithm", "Backend", "Task", "Networks"), case, strict=True))
            try:
                rows.append(row | time_training_case(case, seconds))
            except (MeasurementError, UsageError) as error:
                rows.append(row | {"Remark": f"failed, {last_line(str(error))}"})
    return rows


def time_policies() -> Rows:
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, "-P", "-m", "jitrl.throughput.policy_calls"]
        done = subprocess.run(command, cwd=home, capture_output=True, text=True)
    if done.returncode:
        return [{"Remark": f"failed, {last_line(done.stderr)}"}]
    return json.loads(last_line(done.stdout))


def time_commands() -> Rows:
    """Time each command in a new folder, with an empty compilation cache and then a filled one."""
    rows: dict[str, Record] = {title: {"jitrl": title} for title in COMMANDS}
    with tempfile.TemporaryDirectory() as cache:
        for turn in ("First time", "Again"):
            with tempfile.TemporaryDirectory() as home:
                shutil.copy(shipped_scripts()["ppo"], Path(home, "my_ppo.py"))
                for title, arguments in COMMANDS.items():
                    rows[title][turn] = time_command(arguments, home, Path(cache, title))
    return list(rows.values())


def time_command(arguments: str, home: str, cache: Path) -> str:
    command = [sys.executable, "-m", "jitrl", *shlex.split(arguments)]
    variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)}
    variables["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
    started = time.monotonic()
    done = subprocess.run(command, cwd=home, env=variables, capture_output=True, text=True)
    seconds = time.monotonic() - started
    return f"failed, {last_line(done.stderr)}" if done.returncode else f"{seconds:.1f} s"


def measure_speed(parts: list[str], words: list[str], seconds: float, out: Path) -> int:
    """Write the page anew after each part, and return the exit status."""
    is_ours = not out.exists() or out.read_bytes().startswith(HEADING.encode())
    require(is_ours, f"{out} is not a page that this command wrote. Give another --out.")
    is_known = any(set(words) <= set(case) for case in training_cases())
    require(is_known, f"No training case has all of {words}. Give a name, a backend or a size.")
    measurements = {
        "training": lambda: time_all_training(words, seconds),
        "policy": time_policies,
        "commands": time_commands,
    }
    sections = [HEADING, f"On {describe_processor()}.\n"]
    has_failed = False
    for part in parts:
        rows = measurements[part]()
        print_table(rows)
        has_failed |= "failed, " in str(rows)
        sections += [f"## {part.capitalize()}\n", to_markdown(rows)]
        write_atomically(out, "\n".join(sections).encode())
    print(f"The tables are in {out}")
    return int(has_failed)
