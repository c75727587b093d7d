"""`jitrl tune`, with real processes. It needs the tune extra."""

import csv
import shlex
from functools import partial
from pathlib import Path

import pytest
from helpers import SCRIPTED, SMALL, jitrl, kwargs, read, started, wait_until
from jitrl.driver.suite import make_plan
from jitrl.script.check_flags import flag_type
from jitrl.script.module import shipped_scripts
from jitrl.tuning.space import Range, read_space

pytest.importorskip("optuna")

SCRIPT = SCRIPTED.with_name("scripted_trial.py")
TUNE = f"tune --algorithm {SCRIPT} --seeds 1 2 --out study"


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_a_file_and_flags_give_the_same_space():
    Path("space.toml").write_text(
        """learning-rate = {low = 1e-4, high = "1e-2", log = true}
        gamma = {low = 0, high = 1}
        num_steps = {low = 16, high = 1e2}
        hidden_sizes = [["8", "8"], ["4"]]"""
    )
    words = ["learning_rate=1e-4:0.01:log", "gamma=0:1", "num-steps=16:1e2", "hidden_sizes=8x8,4"]
    ask_type = partial(flag_type, shipped_scripts()["ppo"])
    space = read_space(Path("space.toml"), [], ask_type)
    assert space == read_space(None, words, ask_type)
    assert repr([space["gamma"], space["num_steps"]]) == repr([Range(0.0, 1.0), Range(16, 100)])
    sizes = read_space(None, ["hidden_sizes=16:64", "reward_clip=1:9"], ask_type)
    assert repr(list(sizes.values())) == repr([Range(16, 64), Range(1.0, 9.0)])


def test_a_study_prunes_outlives_crashes_and_a_kill_and_finds_the_best():
    search = "--search rate=1e-5:1:log shape=a,b,crash --trials 24 --wait-for go"
    command = f"{TUNE} --env-ids Small Large {search}"
    with started("-m", "jitrl", *shlex.split(command)) as driver:
        wait_until(lambda: list(Path("study").glob("trials/*/trial_7/*/config.json")), driver)
        driver.kill()
    before = read("study/study.json")["trials"]
    Path("go").touch()
    assert jitrl(command) == 0
    after, trials = read("study/study.json")["trials"], table("study/trials.csv")
    assert after[:7] == before[:7] and after[7]["point"] == before[7]["point"]
    assert len(trials) == 24 and {row["status"] for row in trials} == {
        "finished",
        "pruned",
        "failed",
    }

    best = make_plan("study/best.toml", {}, {}).experiments[0].flags
    winner = max((row for row in trials if row["score"]), key=lambda row: float(row["Small"]))
    assert (best["shape"], best["rate"]) == (winner["shape"], float(winner["rate"]))
    rows = [row for row in table("study/report/summary.csv") if row["env_id"] == "Small"]
    assert [(row["algorithm"], row["finished"]) for row in rows] == [
        ("defaults", "2"),
        ("tuned", "2"),
    ]
    defaults, tuned = (float(row["final_return_iqm"]) for row in rows)
    assert defaults == -2 < tuned == pytest.approx(float(winner["Small"]))
    assert jitrl(command.replace("1e-5", "1e-6")) == 2


def test_a_real_algorithm_is_tuned_and_its_suite_gives_the_best_settings():
    flags = f"--env-ids Pendulum-v1 --total-timesteps 32 {SMALL['ppo']} --seeds 1 --out study"
    flags += " --env-backend gymnasium " + kwargs(render_mode=None)
    assert jitrl(f"tune --algorithm ppo --search gamma=0.5:0.9 --trials 1 {flags}") == 0
    (tuned,) = Path("study").glob("final_0/*/tuned/*/config.json")
    (experiment,) = make_plan("study/best.toml", {}, {}).experiments
    assert 0.5 <= read(tuned)["settings"]["gamma"] == experiment.flags["gamma"] <= 0.9
    assert experiment.flags["hidden_sizes"] == "8"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--trials 1", "Give a --space"),
        ("--search rate=0:1", "Give --trials"),
        ("--search rate=0:1:log --trials 1", "above 0"),
        ("--search rate=2:1 --trials 1", "low below"),
        ("--search rate=1 --trials 1", "LOW:HIGH"),
        ("--search rat=1:2 --trials 1", "--rat"),
        ("--search shape=a,c --trials 1", "invalid choice"),
        ("--search rate=1:2 --rate 1 --trials 1", "both searched and fixed"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(flags, words, capsys):
    assert jitrl(f"{TUNE} --env-ids Small {flags}") == 2
    assert words in capsys.readouterr().err and not Path("study").exists()


def test_trials_that_run_at_once_try_different_points():
    study = pytest.importorskip("jitrl.tuning.study").Study
    searched = study(Path("study.json"), {"a": [1, 2, 3], "b": Range(1, 3)}, ["A"], {})
    assert len({str(searched.ask().point) for _ in range(9)}) == 9


def test_no_trial_is_lost_to_a_full_disk_or_a_stranger_s_signal(capsys):
    fault = """
if Path("full").exists():
    raise OSError(28, "No space left on device")
if not Path("killed").exists():
    Path("killed").touch()
    signal.raise_signal(signal.SIGKILL)
assert flags.shape"""
    Path("mine.py").write_text(SCRIPT.read_text().replace("\nassert flags.shape", fault))
    command = f"{TUNE} --algorithm mine.py --env-ids Small --search rate=0.005:0.02 --trials 3"
    Path("full").touch()
    assert jitrl(command) == 1 and "disk is full" in capsys.readouterr().err
    Path("full").unlink()
    Path("study/study.json").write_text("{")
    assert jitrl(command) == 0
    assert [row["status"] for row in table("study/trials.csv")] == ["finished"] * 3


def test_the_fresh_seeds_may_share_a_process():
    flags = f"--env-ids odd_envs:JaxTidy --env-backend jax --total-timesteps 16 {SMALL['ppo']}"
    search = "--search gamma=0.5:0.9 --trials 1 --seeds 1 2 --seeds-per-process 2"
    assert jitrl(f"tune {flags} {search} --out study") == 0
    assert [row["seeds_in_process"] for row in table("study/report/summary.csv")] == ["2", "2"]
