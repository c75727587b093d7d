"""Every message is true, and its advice works. Values are taken as people type them."""

import ast
import importlib.metadata
import json
import math
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import gymnasium
import jitrl
import pytest
from gymnasium import spaces
from helpers import ALGORITHMS, ROOT, SMALL, kwargs, last_json, read, run, summary, train
from helpers import jitrl as command
from jitrl import cli
from jitrl.algos import ppo
from jitrl.peers import settings as peer_settings
from rich_envs import Echo
from tiny_envs import Counter

TINY = dict(num_envs=2, num_steps=8, num_minibatches=2, update_epochs=1, hidden_sizes=[8])
OTHER_PROGRAMS = re.compile(
    r"--(xla_|query-gpu|format|noheader|all|me$|user|name$|cpus-per|help|version|sweep)"
)


def texts_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def flags_named_in(paths):
    texts = " ".join(text for path in paths for text in texts_in(path))
    named = re.findall(r"(?<![\w-])--[a-z][a-z-]*[a-z](?![\w-])", texts)
    return {flag.replace("--no-", "--") for flag in named if not OTHER_PROGRAMS.match(flag)}


def flags_of(kind):
    return {ppo.as_flag(name) for name in vars(kind())}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_file_names_only_flags_that_it_has(name):
    algorithm = ALGORITHMS[name]
    named = flags_named_in([Path(algorithm.__file__)]) - {"--dataset"}  # That is a plug-in's.
    assert named <= flags_of(algorithm.Flags)


def test_the_package_names_only_flags_that_exist():
    of_files = set().union(*(flags_of(each.seams().Flags) for each in ALGORITHMS.values()))
    plugins = flags_named_in(ROOT.glob("benchmark/plugins/*.py"))
    assert plugins <= of_files | {"--seeds-per-process"}
    (subparsers,) = cli.make_parser()._subparsers._group_actions
    of_commands = {
        flag for each in subparsers.choices.values() for flag in each._option_string_actions
    }
    of_peers = flags_of(peer_settings.BraxFlags)
    assert flags_named_in(ROOT.glob("benchmark/**/*.py")) <= of_files | of_commands | of_peers


@pytest.mark.parametrize(
    ("name", "mistake", "words", "advice"),
    [
        ("ppo", "--num-minibatches 3", "--num-minibatches that divides", "--num-minibatches 4"),
        (
            "ppo",
            "--env-id CartPole-v1 --final-reward-clip 9",
            "needs a --reward-clip",
            "--reward-clip 1",
        ),
        ("ppo", "--devices 2", "give --env-backend jax", "--env-backend jax"),
        ("ppo", "--device gpu", "give --device cpu", "--device cpu"),
        ("ppo", "--learning-rate 1e30", "lower --learning-rate", "--learning-rate 1e-3"),
        ("ppo", "--env-id Pendulum-v2", "Nearest: Pendulum-v1", "--env-id Pendulum-v1"),
        ("ppo", "--env-id Pendulum-v1 --actor-keys a", "Change --actor-keys", "--actor-keys"),
        ("ppo", "--time-budget 0.01", "Raise --time-budget", "--time-budget 1h"),
        (
            "ppo",
            "--env-backend jax --capture-video --eval-max-episode-steps 3",
            "Add --eval-env-backend envpool",
            "--eval-env-backend envpool",
        ),
        (
            "ppo",
            f"--env-id mask_envs:Drawn-v0 {kwargs(seed=0)} --env-wrappers mask_envs:Blinding",
            "give --no-action-masks",
            "--no-action-masks",
        ),
        ("sac", "--buffer-size 8", "--buffer-size must be at least 32", "--buffer-size 32"),
        ("sac", "--buffer-size 1e11", "Lower --buffer-size", "--buffer-size 512"),
        ("sac", "--her-goals 4", "give --her-goals 0", "--her-goals 0"),
        ("dppo", "--risk-level 0.5", "Choose --risk-measure cvar", "--risk-measure cvar"),
    ],
)
def test_following_the_advice_works(name, mistake, words, advice, capsys):
    flags = f"{SMALL[name]} --total-timesteps 64 --eval-max-episode-steps 9 {mistake}"
    assert run(name, flags) in (1, 2)
    assert words in capsys.readouterr().err
    assert run(name, f"{flags} {advice}") == 0


class Talking(Counter):
    action_space = spaces.Dict(move=spaces.Discrete(2), say=spaces.Text(5))


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (Talking, "its action is Text"),
        (gymnasium.vector.SyncVectorEnv([Counter]), "Give env= a single environment"),
    ],
)
def test_what_cannot_be_trained_is_named_for_what_it_is(env, words):
    with pytest.raises(jitrl.UsageError, match=words):
        jitrl.train("ppo", env=env, **TINY)


@pytest.mark.parametrize(
    "text",
    [
        "{'shape': (4, 8), 'limits': [-inf, float('inf')], 'on': True}",
        '{"shape": (4, 8), "limits": [-Infinity, np.inf], "on": true}',
    ],
)
def test_arguments_may_be_python_literals_with_infinity(text):
    expected = {"shape": (4, 8), "limits": [-math.inf, math.inf], "on": True}
    task = f"--env-id rich_envs:Echo --env-kwargs {shlex.quote(text)} --eval-episodes 0"
    folder = train("ppo", f"{task} --total-timesteps 0")
    assert Echo.given == expected
    json.loads((folder / "config.json").read_text(), parse_constant=pytest.fail)
    Echo.given = None
    assert run("ppo", f"--resume {folder} {task} --total-timesteps 16") == 0
    assert Echo.given == expected


def test_a_grid_takes_them_too(capsys):
    task = "--algorithms ppo --env-ids rich_envs:Echo --dry-run"
    assert command(f"run {task} --env-kwargs \"{{'shape': (4, 8)}}\"") == 0
    assert '{"shape": {"__literal__": "(4, 8)"}}' in capsys.readouterr().out


def test_an_episode_without_an_end_is_cut_at_a_length_that_fits_and_is_shown(capsys):
    folder = train("ppo", f"--env-id rich_envs:Echo {kwargs(delay=0.001)} --total-timesteps 16")
    assert "2 of them cut at --eval-max-episode-steps 2000" in capsys.readouterr().out
    assert "cut short at 2,000 steps" in summary(folder)[0]["remarks"]
    assert run("ppo", f"--watch {folder} --eval-max-episode-steps 7") == 0
    assert last_json(capsys)["eval_returns"] == [7, 7]
    flags = ppo.Flags(total_timesteps=320_000)
    assert ppo.longest_episode(flags, ppo.make_env(ppo.read_flags(folder), 0), 1.0) == 20_000


@pytest.mark.parametrize(
    "env_id",
    ["Tetris-v0", "Jumanji/CVRP-v1", "u-turn-v0", "Racetrack-v0", "myoElbowPose1D6MRandom-v0"],
)
def test_a_task_that_ignores_its_seed_in_this_envpool_is_refused(env_id, capsys):
    is_early = importlib.metadata.version("envpool") in ("1.2.5", "1.2.6")
    assert run("ppo", f"--env-id {env_id} --print-config") == (2 if is_early else 0)
    assert ("ignores its seed" in capsys.readouterr().err) == is_early


@pytest.mark.parametrize("env_id", ["Tetris-v5", "Knapsack-v1", "merge-v0", "myoLegWalk-v0"])
def test_its_neighbours_are_not(env_id):
    assert not re.match(ppo.UNFAITHFUL_TASKS, env_id)


def test_a_folder_of_pickles_that_a_stored_run_names_must_be_named_by_the_user(capsys):
    Path("download/scenarios").mkdir(parents=True)
    Path("download/scenarios/dataset_summary.pkl").touch()
    named = kwargs(data_directory="download/scenarios")
    train(
        "ppo",
        f"--env-id rich_envs:Echo {named} --total-timesteps 0 --eval-episodes 0",
        "download/run",
    )
    watch = "--watch download/run --eval-max-episode-steps 2"
    assert run("ppo", watch) == 2
    assert "give it yourself with --env-kwargs" in capsys.readouterr().err
    assert run("ppo", f"{watch} {named}") == 0


@pytest.mark.slow
def test_an_accent_is_escaped_on_an_ascii_terminal():
    suite = 'algorithms = ["écru"]\nenv_ids = ["CartPole-v1"]\n[algorithm."écru"]\nscript = "ppo"'
    Path("suite.toml").write_text(suite, encoding="utf-8")
    ascii_only = dict(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    call = [sys.executable, "-m", "jitrl", "run", "--suite", "suite.toml"]
    assert b"\\xe9cru" in subprocess.check_output([*call, "--dry-run"], env=os.environ | ascii_only)
    subprocess.run([*call, "--total-timesteps", "0"], env=os.environ | ascii_only, check=True)
    report = [sys.executable, "-m", "jitrl", "report", "runs/suite"]
    subprocess.run(report, env=os.environ | ascii_only, check=True)
    assert read(next(Path("runs").rglob("config.json")))["settings"]["exp_name"] == "écru"


@pytest.mark.slow
@pytest.mark.parametrize("modules", ["envpool, mujoco", "mujoco, envpool"])
def test_mujoco_s_own_egl_gives_a_picture_or_an_error_before_training(modules):
    pytest.importorskip("mujoco")
    flags = "env_id='Hopper-v4', total_timesteps=0, capture_video=True, eval_episodes=1"
    program = f"import {modules}, jitrl; jitrl.train('ppo', {flags}, eval_max_episode_steps=2)"
    variables = os.environ | {"MUJOCO_GL": "egl"}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True)
    if done.returncode:
        assert modules == "envpool, mujoco" and b"Import mujoco before envpool" in done.stderr
    assert bool(list(Path().rglob("*.mp4"))) == (not done.returncode)


def test_the_newest_stage_fails_without_a_newer_python():
    script = (ROOT / ".ci/run").read_text()
    stage = re.search(r"^newest\(\) \{.*?^\}", script, re.MULTILINE | re.DOTALL)[0]
    assert subprocess.run(["bash", "-c", f"find_python() {{ false; }}\n{stage}\nnewest"]).returncode
