import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from helpers import SCRIPTED, jitrl, summary
from jitrl.report.estimates import estimate, on_one_axis
from stored_runs import store


def test_the_estimate_agrees_with_scipy_s_trimmed_t_interval():
    values = np.random.default_rng(0).exponential(size=20)
    centre, *interval = estimate(values)
    assert centre == pytest.approx(np.sort(values)[5:15].mean())
    yuen = scipy.stats.ttest_ind(values, np.zeros(20), equal_var=False, trim=0.25)
    assert interval == pytest.approx(yuen.confidence_interval(0.956))


def test_a_curve_stops_where_fewer_than_half_of_the_seeds_go_on():
    curves = [(np.array([0, end]), np.array([0, 2 * end])) for end in (4, 10, 50)]
    x, values = on_one_axis(curves, points=11)
    assert x.tolist() == list(range(11))
    np.testing.assert_allclose(estimate(values).centre, (2 * np.minimum(x, 4) + 4 * x) / 3)


def test_seeds_that_end_a_moment_apart_are_all_in_the_last_point():
    curves = [(np.array([0, end]), np.full(2, y)) for end, y in [(99, 0), (100, 30), (101, 30)]]
    assert estimate(on_one_axis(curves, 120)[1]).centre[-1] == 20


def test_the_table_holds_the_figures_of_an_unfinished_grid():
    for seed, (final, slope) in enumerate([(0, 1), (10, 10), (20, 25), (1000, 50), (None, 50)]):
        store(str(seed), final, slope=slope)
    (row,) = summary(flags="--target-return 50")
    assert (row["seeds"], row["finished"], row["final_return_iqm"]) == ("5", "4", "257.5")
    assert (row["reached_target"], row["seconds_to_target"]) == ("3", "3.5")  # of never, 5, 2, 1
    assert row["steps_per_second"] == "500.0"
    assert Path("report/Task-v0.png").read_bytes().startswith(b"\x89PNG")
    assert Path("report/Task-v0.pdf").read_bytes().startswith(b"%PDF")
    page = Path("report/index.html").read_text()
    assert "have not finished" in page and "data:image/png" in page and "http" not in page[:2000]


def test_failed_runs_are_counted():
    assert jitrl(f"run --algorithms {SCRIPTED} --env-ids crash --out grid") == 1
    assert [(row["failed"], row["final_return_iqm"]) for row in summary()] == [("1", "")]
    assert "exit status 1" in Path("report/index.html").read_text()


def test_other_settings_and_other_simulators_are_never_pooled():
    store("a", 1, gamma=0.9)
    store("b", 2, gamma=0.99)
    store("c", 3, env_backend="jax")
    store("d", 4, env_backend="jax", eval_env_backend="envpool")
    assert {row["algorithm"]: row["final_return_iqm"] for row in summary()} == {
        "ppo gamma=0.9": "1.0",
        "ppo gamma=0.99": "2.0",
        "ppo (JAX simulator)": "3.0",
        "ppo (trained on jax, scored on envpool)": "4.0",
    }


def origin(script, algorithm="ppo", **more):
    return dict(algorithm=algorithm, script_sha256=script * 64, **more)


def returns_by_row(folders="grid"):
    return {row["algorithm"]: (row["seeds"], row["final_return_iqm"]) for row in summary(folders)}


def test_other_algorithms_and_scripts_are_never_pooled_whatever_their_name():
    store("1", 1, "baseline", config=origin("a"))
    store("2", 2, "baseline", config=origin("b", "dppo"), num_quantiles=8)
    store("3", 3, "mine", config=origin("c"))
    store("4", 5, "mine", config=origin("c"))
    store("5", 5, "mine", config=origin("d"))
    store("6", 6, "mine", config=origin("d", earlier_scripts=["c" * 64]))
    store("7", 7, "flags", gamma=1)
    store("8", 8, "flags")
    assert returns_by_row() == {
        "baseline algorithm=ppo": ("1", "1.0"),
        "baseline algorithm=dppo": ("1", "2.0"),
        "mine script=cccccccc": ("2", "4.0"),
        "mine script=dddddddd": ("1", "5.0"),
        "mine script=cccccccc+dddddddd": ("1", "6.0"),
        "flags gamma=1": ("1", "7.0"),
        "flags gamma=None": ("1", "8.0"),
    }


@pytest.mark.parametrize("has_ids", [True, False])
def test_a_run_and_its_backup_count_once_as_the_one_that_came_further(has_ids, capsys):
    for seed, final in [("1", 10), ("2", None)]:
        store(seed, final, config=origin("a", run_id=seed if has_ids else None))
    shutil.copytree("grid", "a_backup")
    Path("grid/2/result.json").write_text('{"status": "finished", "eval_return_mean": 30}')
    assert returns_by_row("a_backup grid") == returns_by_row(".") == {"ppo": ("2", "20.0")}
    assert "Copies of other runs are left out: 2" in capsys.readouterr().err


def test_a_seed_that_was_run_twice_is_one_seed(capsys):
    store("a", None, config=origin("a", run_id="a"), seed=1)
    store("b", 30, config=origin("a", run_id="b"), seed=1)
    store("c", 30, config=origin("a", run_id="c"), seed=1)
    (row,) = summary()
    assert (row["seeds"], row["final_return_iqm"], row["final_return_low"]) == ("1", "30.0", "")
    assert "run twice counts once" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("width", "start"), [(120, "Environment Algorithm"), (40, "Environment Task")]
)
def test_a_narrow_terminal_gets_a_list_with_whole_words(width, start, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    store("a", 1, name="a_rather_long_name")
    summary()
    printed = " ".join(capsys.readouterr().out.split())
    assert printed.startswith(start) and "a_rather_long_name" in printed


def test_a_name_stays_text():
    store("a", 1, name="=1+1<script>$\\oops$|")
    assert summary()[0]["algorithm"].startswith("'=1+1")
    page = Path("report/index.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page
    assert r"\$\|" in Path("report/summary.md").read_text()


@pytest.mark.parametrize(("folder", "words"), [(".", "no run"), ("missing", "not a folder")])
def test_a_folder_without_runs_is_refused(folder, words, capsys):
    assert jitrl(f"report {folder}") == 2
    assert words in capsys.readouterr().err
