import contextlib
import csv
import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import psutil
from jitrl import cli
from jitrl.algos import dppo, dqn, ppo, ppo_recurrent, ppo_selfplay, sac
from jitrl.script.module import import_script

ROOT = Path(__file__).parents[2]
ALGORITHMS = {"ppo": ppo, "dppo": dppo, "sac": sac, "ppo_recurrent": ppo_recurrent, "dqn": dqn}
ALL_FILES = ALGORITHMS | {"ppo_selfplay": ppo_selfplay}  # The others take tasks of one agent.
CONTINUOUS = [name for name in ALGORITHMS if name != "dqn"]  # those that take Box actions
SCRIPTED = Path(__file__).with_name("scripted_run.py")

# Iterations of 16 steps, with networks that compile quickly.
TINY = "--num-envs 2 --num-steps 8 --hidden-sizes 8 --eval-episodes 2 --log-every-steps 16"
SMALL = {
    "ppo": f"{TINY} --num-minibatches 2 --update-epochs 1",
    "dppo": f"{TINY} --num-minibatches 2 --update-epochs 1 --num-quantiles 4",
    "ppo_selfplay": f"{TINY} --num-minibatches 2 --update-epochs 1 --eval-num-envs 2",
    "ppo_recurrent": f"{TINY} --num-minibatches 1 --update-epochs 1 --memory-size 4",
    "sac": f"{TINY} --learning-starts 32 --batch-size 8 --buffer-size 512 --policy-frequency 1 "
    "--updates-per-step 0.125",
    "dqn": f"{TINY} --learning-starts 32 --batch-size 8 --buffer-size 512 --updates-per-step 0.125",
}


def simple_task(name):
    return "CartPole-v1" if name == "dqn" else "Pendulum-v1"


def run(name, flags):
    """Run an algorithm, named or as a module, in this process. Returns its exit status."""
    try:
        return ALL_FILES.get(name, name).main(shlex.split(flags))
    except SystemExit as ending:
        return ending.code


def edited(name, *changes, path="mine.py"):
    """A user's copy of an algorithm file, with each (old, new) replaced."""
    text = Path(ALL_FILES[name].__file__).read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new, 1)
    Path(path).write_text(text)
    return import_script(Path(path).absolute())


def train(name, flags, folder="run"):
    small = SMALL[getattr(name, "ALGORITHM", name)]
    assert run(name, f"{small} {flags} --run-dir {folder}") == 0
    return Path(folder)


def kwargs(flag="--env-kwargs", **values):
    return f"{flag} {shlex.quote(json.dumps(values))}"


def read(path):
    return json.loads(Path(path).read_text())


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def checkpoints(folder):
    return sorted(Path(folder).glob("checkpoints/step_*.npz"))


def arrays(path):
    with np.load(path) as archive:
        return {
            name: archive[name] for name in archive if not name.startswith(("progress", "probe"))
        }


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def summary(folders="grid", flags=""):
    """The rows of the report's summary.csv."""
    assert jitrl(f"report {folders} --out report {flags}") == 0
    return list(csv.DictReader(Path("report/summary.csv").read_text().splitlines()))


def last_json(capsys):
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def load(name, folder):
    """The flags, an environment and the agent of a stored run."""
    algorithm = ALL_FILES[name]
    flags = algorithm.read_flags(Path(folder))
    env = algorithm.make_env(flags, seed=0)
    return flags, env, algorithm.load_agent(Path(folder), flags, env)[0]


def play(env, actions):
    """The TimeSteps that follow these actions, as (time, envs, ...)."""

    def step(state, action):
        state = env.step(state, action)
        return state, state.last

    return jax.device_get(
        jax.jit(lambda *start: jax.lax.scan(step, *start))(env.reset(), actions)[1]
    )


def first_evaluation_return(env, policy):
    """Of the episode that a run with seed 1 is evaluated on first, played in plain Gymnasium."""
    (observation, _), total, over = env.reset(seed=ppo.derive_seed(1, 0)), 0, False
    while not over:
        observation, reward, *ends, _ = env.step(policy(observation))
        total, over = total + reward, any(ends)
    return total


def random_steps(random, length=40, envs=3):
    """A rollout with both kinds of episode end, each followed by its reset step."""
    terminated, truncated = np.zeros((2, length, envs), bool)
    valid = np.ones((length, envs), bool)
    for now in range(length):
        if now:
            valid[now] = ~(terminated[now - 1] | truncated[now - 1])
        terminated[now], truncated[now] = (random.random((2, envs)) < 0.12) & valid[now]
    reward = (random.normal(size=(length, envs)) * valid).astype("float32")
    return ppo.TimeStep(reward, reward, terminated, truncated, valid, terminated | truncated, {})


@contextlib.contextmanager
def started(*command, **options):
    """A Python process in a group of its own, which is ended with the test."""
    with subprocess.Popen(
        [sys.executable, *map(str, command)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.poll() is None:
                    for child in psutil.Process(process.pid).children(recursive=True):
                        child.kill()
            process.kill()


def wait_until(condition, process=None):
    """The test's timeout bounds the wait."""
    while not condition():
        assert process is None or process.poll() is None, process.stdout.read()
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def jitrl(arguments):
    """Run the jitrl command in this process, and return its exit status."""
    try:
        return cli.main(shlex.split(arguments))
    except SystemExit as ending:
        return ending.code


def starts(folder):
    """What scripted_run.py noted each time that it was started in this folder."""
    path = Path(folder, "starts.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def reformatted(text):
    """Change quotes, brackets and spacing, as a formatter with other settings would."""
    text = text.replace("require(not ", "require( not ").replace('"float32"', "'float32'")
    return text.replace("\n\n\ndef ", "\n\n\n\ndef ").replace("return 0\n", "return (0)\n")
