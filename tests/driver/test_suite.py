"""From a suite file and flags to the runs of a grid."""

from pathlib import Path

import pytest
from helpers import SCRIPTED, jitrl
from jitrl.driver.flag_values import from_arguments
from jitrl.driver.suite import make_plan
from jitrl.files import file_name
from jitrl.script.check_flags import resolve_settings

GRID = 'algorithms = ["ppo", "sac"]\nenv_ids = ["A", "B"]\n'


def plan(text, flags="", **axes):
    Path("mine.toml").write_text(text)
    return make_plan("mine.toml", axes, from_arguments(flags.split()))


def test_the_most_specific_table_wins_and_the_command_line_beats_them_all():
    text = f"""{GRID}
        flags = {{ gamma = 0.1, num-envs = 1 }}
        algorithm.sac.gamma = 0.2
        environment.B.gamma = 0.3
        environment.B.algorithm.sac.gamma = 0.4
    """
    experiments = plan(text, "--num-envs 8").experiments
    gammas = {(each.env_id, each.name): each.flags["gamma"] for each in experiments}
    assert gammas == {("A", "ppo"): 0.1, ("A", "sac"): 0.2, ("B", "ppo"): 0.3, ("B", "sac"): 0.4}
    assert {each.flags["num_envs"] for each in experiments} == {"8"}
    narrowed = plan(text, algorithms=["sac"], env_ids=["B"], seeds=[7])
    assert ([each.flags["gamma"] for each in narrowed.experiments], narrowed.seeds) == ([0.4], [7])


def test_a_list_is_a_sweep_unless_the_flag_takes_a_list():
    text = """algorithms = ["ppo"]\nenv_ids = ["A"]
        flags = { gamma = [0.9, 0.99], hidden_sizes = [8, 8], anneal_lr = false }"""
    first, second = plan(text).experiments
    assert (first.name, second.name) == ("ppo gamma=0.9", "ppo gamma=0.99")
    assert " ".join(first.arguments(3)).endswith("3 --gamma 0.9 --hidden-sizes 8 8 --no-anneal-lr")
    assert len(plan(text.replace("[8, 8]", "[[8, 8], [4]]")).experiments) == 4


def test_environment_arguments_merge_key_by_key():
    experiments = plan(GRID + "env_kwargs = {a = 1, b = 2}", '--env-kwargs {"b":3}').experiments
    assert experiments[0].flags["env_kwargs"] == {"a": 1, "b": 3}


def test_a_file_from_windows_works():
    Path("mine.toml").write_bytes(GRID.replace("\n", "\r\n").encode("utf-8-sig"))
    assert len(make_plan("mine.toml", {}, {}).experiments) == 4


def test_names_become_distinct_folders_that_stay_inside_the_grid():
    names = [file_name(text) for text in ("a/b", "a:b", "a_b", "..", "x" * 300, "x" * 301)]
    assert len(set(names)) == 6
    assert all("/" not in name and name[0] != "." and len(name) < 120 for name in names)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (GRID + "seed = [1]", "Nearest: seeds"),
        (GRID + "seeds = [1, 1]", "distinct"),
        (GRID + "seeds = 1", "must be a list"),
        (GRID + "[algorithm.ppp]", "not among its algorithms"),
        (GRID + "flags.run_dir = 'x'", "sets --run-dir itself"),
        (GRID + "flags.gamma = []", "empty list"),
        (GRID + "flags.gamma = [1, 1]", "comes twice"),
        (GRID + "[", "not TOML"),
        (GRID + "gamma = 0.9", "belongs under [flags]"),
        (GRID + "[flags]\nseeds = [1]", "above the suite's first"),
        (GRID + "[flags]\nnum-envs = 1\nnum_envs = 2", "both num-envs and num_envs"),
        (GRID + "[flags]\nanneal_lr = true\nno-anneal-lr = true", "which are one flag"),
        (GRID + "time_budget = 10m", "`time_budget = 10m`. Text needs quotes"),
        (GRID + "time_budget = \u201c10m\u201d", "straight quotes"),
        (GRID + "time_budget = '1:30'", '"1h30m"'),
        (GRID + "total_timesteps = 1,000,000", "like 1_000_000"),
        (GRID + "total_timesteps = '1.000'", '"1M"'),
        (GRID + "flags.anneal_lr = False", "lower case"),
        ('algorithms = ["td3"]\nenv_ids = ["A"]', "neither a file nor"),
        (f'algorithms = ["{SCRIPTED}"]\nenv_ids = ["A"]\nflags.scor = 1', "--scor"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(text, words, capsys):
    Path("mine.toml").write_text(text.replace('"ppo", "sac"', f'"{SCRIPTED}"'))
    assert jitrl("run --suite mine.toml") == 2
    assert words in capsys.readouterr().err
    assert not Path("runs").exists()


def test_the_algorithm_files_accept_the_shipped_suites():
    plans = [make_plan(name, {}, {}) for name in ("bipedal", "smoke", "dmc")]
    commands = [[str(e.script), *e.arguments(1)] for each in plans for e in each.experiments]
    bipedal, *_, dmc = resolve_settings(commands)
    assert (bipedal["time_budget"], bipedal["total_timesteps"]) == (600, None)
    assert (dmc["action_repeat"], dmc["updates_per_step"], dmc["num_envs"]) == (8, 1 / 16, 16)


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ('time_budget = "10 min"', 'time_budget = "600"'),
        ('time_budget = "1h30m"', 'time_budget = "5400"'),
        ("time_budget = 01:30:00", 'time_budget = "5400"'),
        ('total_timesteps = "1.5M"', "total_timesteps = 1_500_000"),
        ('total-timesteps = "250,000"', "total_timesteps = 250_000"),
        ('flags.anneal_lr = "False"', "flags.anneal_lr = false"),
        ('flags."--no-anneal-lr" = true', "flags.anneal_lr = false"),
        ('seeds = ["1", 2.0]', "seeds = [1, 2]"),
        ("env_kwargs = '{\"a\": 1}'", "env_kwargs.a = 1"),
    ],
)
def test_a_value_as_people_type_it_gives_the_plan_of_a_clean_one(typed, clean):
    assert plan(GRID + typed) == plan(GRID + clean)


def test_a_variant_keeps_its_whole_name():
    text = 'algorithms = ["lr/2"]\nenv_ids = ["A"]\nalgorithm."lr/2".script = "ppo"'
    assert plan(text).experiments[0].name == "lr/2"


@pytest.mark.parametrize(
    ("flags", "words"),
    [("sac", "bounded Box"), ("ppo --env-kwargs '{\"wings\": 2}'", "wings")],
)
def test_a_dry_run_opens_the_environment(flags, words, capsys):
    assert jitrl(f"run --env-ids CartPole-v1 --dry-run --algorithms {flags}") == 2
    assert words in capsys.readouterr().err
