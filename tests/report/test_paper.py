"""What a report shows of a score, where it puts its files, and its tables for a paper."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import contents, jitrl, summary
from stored_runs import store


def table(name):
    with Path("report", name).open(newline="") as file:
        return list(csv.DictReader(file))


def log_also(folder, key, value):
    path = Path("grid", folder, "metrics.jsonl")
    rows = [json.loads(line) | {key: value} for line in path.read_text().splitlines()[:-1]]
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


@pytest.mark.parametrize(
    ("band", "edges"),
    [
        ("interval", [3 - 6.572, 3 + 6.572]),
        ("deviation", [3 - np.std([1, 2, 6], ddof=1), 3 + np.std([1, 2, 6], ddof=1)]),
        ("range", [1, 6]),
        ("seeds", []),
    ],
)
def test_any_logged_metric_is_plotted_with_the_band_that_is_asked_for(band, edges):
    for value in (1, 2, 6):
        store(str(value), 0)
        log_also(str(value), "my/own", value)
    summary(flags=f"--metrics my/own --band {band}")
    (point,) = {
        (r["y"], r["low"], r["high"]) for r in table("curves.csv") if r["metric"] == "my/own"
    }
    assert [float(each) for each in point if each] == pytest.approx([3, *edges], abs=1e-3)


def test_labels_name_rows_in_every_file_and_a_mistake_gets_the_nearest(capsys):
    store("a", 1, gamma=0.9)
    store("b", 2, gamma=0.99)
    store("c", 3, "sac", env_backend="jax")
    rows = summary(flags="--labels 'ppo gamma=0.9=Short (γ=0.9)' sac=Ours --baseline sac")  # noqa: RUF001
    names = ["Short (γ=0.9)", "ppo gamma=0.99", "Ours (JAX simulator)"]  # noqa: RUF001
    assert [row["algorithm"] for row in rows] == names
    assert {row["algorithm"] for row in table("curves.csv")} == set(names)
    assert table("aggregate.csv")[0]["baseline"] == names[2]
    for flags in ("--labels sca=A", "--metrics episode_retrun"):
        assert jitrl(f"report grid {flags}") == 2
    errors = capsys.readouterr().err
    assert "Nearest: sac" in errors and "Nearest: train/episode_return" in errors


def test_a_latex_cell_is_a_name_or_a_number_and_what_all_rows_share_is_said_once():
    for seed in range(4):
        store(f"a{seed}", -seed, env_backend="jax", config={"seeds_in_process": 4})
        store(f"b{seed}", 2 * seed, "sac", env_backend="jax")
    summary()
    text = Path("report/summary.tex").read_text()
    body = text.split("\\midrule\n")[1].split("\\bottomrule")[0].splitlines()
    assert body == [
        r"ppo\textsuperscript{1} & $-1.5$ & $-3.6$ & $0.6$ \\",
        r"sac & $3.0$ & $-1.1$ & $7.1$ \\",
    ]
    for words in ("Task-v0", "JAX", "sharing their time", "Mean over"):
        assert text.count(words) == 1


def test_a_small_info_value_keeps_its_digits():
    store("a", 1, log_info=["slip"])
    log_also("a", "train/slip", 0.004)
    summary()
    assert "| 0.0040 |" in Path("report/summary.md").read_text()


def test_a_changed_task_has_no_stock_target():
    store("a", 1, "stock", env_id="CartPole-v1")
    store("b", 1, "changed", env_id="CartPole-v1", env_kwargs={"max_episode_steps": 50})
    assert [row["target_return"] for row in summary()] == ["", "475"]


def test_hardware_splits_rows_under_a_time_budget_and_a_simulator_s_version_always():
    for cores in (1, 2):
        machine = {"algorithm": "ppo", "cores": cores, "device": "cpu"}
        store(f"timed{cores}", 1, "timed", config=machine, time_budget=9)
        store(f"steps{cores}", 1, "steps", config=machine)
        version = {"versions": {"envpool": f"1.2.{3 + 2 * cores}"}}
        store(f"soft{cores}", 1, "finger", config=version, env_backend="envpool")
    assert [row["algorithm"] for row in summary()] == [
        "finger envpool=1.2.5",
        "finger envpool=1.2.7",
        "steps",
        "timed cores=1",
        "timed cores=2",
    ]


def test_seeds_that_are_each_fine_tuned_from_their_own_run_are_one_row_with_no_path():
    for seed, gamma in enumerate([0.9, 0.9, 0.5]):
        parent = {"settings": {"exp_name": f"from{gamma}", "gamma": gamma, "seed": seed}}
        store(str(seed), 1, config={"parent": parent}, init_from=f"/home/ada/runs/{seed}", seed=1)
    rows = [(row["algorithm"], row["seeds"]) for row in summary()]
    assert rows == [("ppo init_from=from0.5", "1"), ("ppo init_from=from0.9", "2")]
    assert not any(b"/home" in content for content in contents("report").values())


def test_a_name_with_control_characters_is_one_cell_of_plain_text():
    store("a", 1, "one\r=1+1\x1b[2J")
    summary()
    assert [row["algorithm"] for row in table("summary.csv")] == ["one =1+1 [2J"]


def test_no_outdated_file_stays_and_none_of_the_user_s_is_replaced(capsys):
    store("a", 1, env_id="Old-v0")
    store("b", 1)
    summary()
    Path("report/notes.pdf").write_text("mine")
    summary("grid/b")
    assert not list(Path("report").glob("Old*")) and Path("report/notes.pdf").exists()

    Path("site").mkdir()
    for path in ("site/index.html", "report/summary.tex"):
        Path(path).write_text("mine")
        before = contents(Path(path).parent)
        assert jitrl(f"report grid --out {Path(path).parent}") == 2
        assert Path(path).name in capsys.readouterr().err and contents(Path(path).parent) == before


def test_each_panel_is_a_file_and_few_seeds_are_drawn_in_place_of_a_band():
    for count, name in [(3, "few"), (4, "enough")]:
        for seed in range(count):
            store(f"{name}{seed}", seed, name, slope=seed + 1)
    summary()
    panels = sorted(path.stem for path in Path("report").glob("Task-v0*.pdf"))
    assert panels == ["Task-v0", "Task-v0,final,return", "Task-v0,return,by,time"]
    has_band = {
        (row["algorithm"], bool(row["low"])) for row in table("curves.csv") if row["env_id"]
    }
    assert has_band == {("few", False), ("enough", True)}


def test_logged_costs_and_success_rates_get_intervals():
    for seed, cost in enumerate((1, 2, 6)):
        store(str(seed), 0, log_info_sum=["cost"])
        log_also(str(seed), "eval/cost_sum", cost)
        if seed:  # The first never succeeded, and so logged no rate.
            rows = Path(f"grid/{seed}/metrics.jsonl").read_text()
            Path(f"grid/{seed}/metrics.jsonl").write_text(
                rows.replace("{", '{"eval/success_rate": 0.9, ')
            )
    (row,) = summary()
    costs = [float(row[f"eval/cost_sum{end}"]) for end in ("", "_low", "_high")]
    assert costs == pytest.approx([3, 3 - 6.572, 3 + 6.572], abs=1e-3)
    rates = [float(row[f"eval/success_rate{end}"]) for end in ("", "_low", "_high")]
    assert rates == pytest.approx([0.6, 0, 1])
    assert "$3.00$ & $-3.57$ & $9.57$" in Path("report/summary.tex").read_text()
    assert "3.00 (-3.57 to 9.57)" in Path("report/index.html").read_text()
