"""Intervals by simulation, scores across environments against references, and the paper's files."""

import csv
import itertools
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from helpers import jitrl, summary
from jitrl.report.bootstrap import Resamples, probability_of_improvement
from jitrl.report.estimates import estimate, estimate_mean, on_one_axis
from matplotlib.figure import Figure
from stored_runs import store

RETURNS = {
    "normal": scipy.stats.norm(),
    "exponential": scipy.stats.expon(),
    "lognormal": scipy.stats.lognorm(0.75),
}


def true_interquartile_mean(distribution):
    return distribution.ppf(np.linspace(0.25, 0.75, 10_001)).mean()


@pytest.mark.parametrize("seeds", range(2, 21))
def test_on_normal_returns_the_interval_covers_95_times_in_100_and_is_near_student_s(seeds):
    returns = RETURNS["normal"].rvs((20_000, seeds), random_state=0)
    _, low, high = estimate(returns)
    assert 0.94 < np.mean((low <= 0) & (high >= 0)) < 0.96
    students = scipy.stats.ttest_1samp(returns, 0, axis=1).confidence_interval()
    assert np.mean(high - low) < 1.5 * np.mean(students.high - students.low)


@pytest.mark.parametrize("seeds", range(2, 21))
@pytest.mark.parametrize("shape", ["exponential", "lognormal"])
def test_on_skewed_returns_it_covers_as_often_as_the_manual_says(shape, seeds):
    _, low, high = estimate(RETURNS[shape].rvs((20_000, seeds), random_state=0))
    is_trimmed = seeds >= 6
    truth = true_interquartile_mean(RETURNS[shape]) if is_trimmed else RETURNS[shape].mean()
    assert (0.92 if is_trimmed else 0.87) < np.mean((low <= truth) & (truth <= high)) < 0.96


def test_four_seeds_get_student_s_interval_and_the_report_says_that_it_is_a_mean():
    finals = [-184, -196, -142, -139]
    for seed, final in enumerate(finals):
        store(str(seed), final)
    (row,) = summary()
    interval = float(row["final_return_low"]), float(row["final_return_high"])
    assert interval == pytest.approx(scipy.stats.ttest_1samp(finals, 0).confidence_interval())
    assert (row["statistic"], float(row["final_return_iqm"])) == ("mean", np.mean(finals))
    assert estimate_mean(np.array(finals)).low == interval[0]


@pytest.mark.parametrize(("seeds", "environments"), [(2, 1), (3, 1), (5, 1), (3, 4), (10, 2)])
@pytest.mark.parametrize("lead", [0, 1])
def test_the_probability_of_improvement_is_covered(seeds, environments, lead):
    samples = np.random.default_rng(0).normal(size=(400, 2, environments, seeds))
    truth = scipy.stats.norm.cdf(lead / 2**0.5)
    found = [probability_of_improvement([*ours + lead], [*theirs]) for ours, theirs in samples]
    assert np.mean([low <= truth <= high for _, low, high in found]) > 0.93


@pytest.mark.parametrize("ours", [[1, 3], [8, 9]])
def test_two_seeds_each_never_give_certainty(ours):
    _, low, high = probability_of_improvement([np.array(ours)], [np.array([2, 4])])
    assert low < 0.5 < high
    profile = Resamples([2]).profile(np.array(ours), np.array([0]))
    assert profile.low == pytest.approx(
        scipy.stats.binomtest(2, 2).proportion_ci(method="wilson").low, abs=2e-3
    )


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
@pytest.mark.parametrize("shape", ["normal", "exponential"])
def test_intervals_across_environments_cover_about_95_times_in_100(shape, seeds):
    distribution, resamples = RETURNS[shape], Resamples([seeds] * 4, count=400)
    samples = distribution.rvs((400, 4 * seeds), random_state=1)
    for statistic, truth in [
        (resamples.mean, distribution.mean()),
        (resamples.interquartile_mean, true_interquartile_mean(distribution)),
    ]:
        covered = np.mean([low <= truth <= high for _, low, high in map(statistic, samples)])
        assert 0.9 < covered < 0.995


def test_one_seed_gets_no_interval_and_few_get_a_caveat_beside_the_number():
    store("1", 5, "alone")
    for seed, final in enumerate([1, 2, 6]):
        store(f"few{seed}", final, "few")
    alone, few = summary()
    assert alone["final_return_low"] == alone["final_return_high"] == ""
    expected = scipy.stats.ttest_1samp([1, 2, 6], 0).confidence_interval()
    assert (float(few["final_return_low"]), float(few["final_return_high"])) == pytest.approx(
        expected
    )
    assert "3.0 (-3.6 to 9.6), few seeds: approximate" in Path("report/index.html").read_text()


def test_scores_across_environments_equal_rliable_s():
    metrics = pytest.importorskip("rliable.metrics")
    ours, theirs = np.random.default_rng(0).exponential(size=(2, 5, 7)).round(1)  # runs, tasks
    resamples, flat = Resamples([5] * 7), ours.T.ravel()
    for statistic, reference in [
        (resamples.interquartile_mean, metrics.aggregate_iqm),
        (resamples.median, metrics.aggregate_median),
        (resamples.mean, metrics.aggregate_mean),
        (resamples.optimality_gap, metrics.aggregate_optimality_gap),
    ]:
        assert statistic(flat).centre == pytest.approx(reference(ours))
    expected = metrics.probability_of_improvement(ours, theirs)
    assert probability_of_improvement([*ours.T], [*theirs.T]).centre == pytest.approx(expected)


def test_an_environment_with_more_seeds_weighs_no_more():
    scores, resamples = np.array([0, 0, 0, 0, 0, 0, 1, 1.0]), Resamples([6, 2])
    assert resamples.mean(scores).centre == resamples.median(scores).centre == pytest.approx(0.5)
    assert resamples.interquartile_mean(scores).centre == pytest.approx(0.5)
    assert resamples.profile(scores, np.array([-1, 0.5, 1])).centre == pytest.approx([1, 0.5, 0])


def table(name):
    return list(csv.DictReader(Path("report", name).read_text().splitlines()))


def test_each_environment_s_scale_is_named_and_a_variant_that_lacks_one_is_not_compared(capsys):
    finals = {"Own-v0": (10, 30), "CheetahRun-v1": (460, 920), "Seen-v0": (-7, -3)}
    for (env_id, pair), seed in itertools.product(finals.items(), (1, 2)):
        for name, final in zip(("old", "new"), pair, strict=True):
            store(f"{env_id}{name}{seed}", final, name, env_id=env_id)
    store("lone", 40, "partial", env_id="Own-v0")
    Path("scales.toml").write_text("Own-v0 = [0, 40]")
    summary(flags="--reference scales.toml --baseline old")
    new, old, partial = table("aggregate.csv")
    assert float(old["mean"]) == pytest.approx((0.25 + 0.5 + 7 / 11) / 3)
    assert float(new["optimality_gap"]) == pytest.approx(0.25 / 3)
    assert float(new["probability_of_improvement"]) == pytest.approx(1)
    assert (partial["iqm"], partial["missing"]) == ("", "CheetahRun-v1 Seen-v0")
    page = Path("report/index.html").read_text()
    for words in ("your reference", "best published", "size of the final returns", "not compared"):
        assert words in page
    assert jitrl("report grid --baseline partial") == jitrl("report grid --baseline ol") == 2
    assert "Nearest: old" in capsys.readouterr().err


def test_a_curve_moves_only_when_returns_do():
    early, late = (np.array([1, 10]), np.full(2, 100)), (np.array([5, 20]), np.zeros(2))
    x, values = on_one_axis([early, late], 120)
    assert (x[0], x[-1], set(estimate(values).centre)) == (5, 20, {50})


def test_curves_csv_has_exactly_the_plotted_points(monkeypatch):
    def note_lines(figure, path, **options):
        if Path(path).suffix == ".png":
            lines = [line for axes in figure.axes for line in axes.lines]
            plotted.extend(
                tuple(p) for line in lines if len(line.get_xdata()) > 9 for p in line.get_xydata()
            )
        save(figure, path, **options)

    plotted, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", note_lines)
    store("1", 10, slope=1)
    store("2", 30, slope=3)
    summary(flags="--band interval")
    rows = table("curves.csv")
    assert sorted(plotted) == sorted((float(row["x"]), float(row["y"])) for row in rows)
    timed = [row for row in rows if row["env_id"] and row["axis"] == "time"]
    assert [float(row["y"]) for row in timed] == pytest.approx(
        [2 * float(row["x"]) for row in timed]
    )


def test_runs_that_were_never_evaluated_are_reported():
    store("1", None)
    Path("grid/1/result.json").write_text('{"status": "finished", "eval_return_mean": null}')
    assert [(row["finished"], row["final_return_iqm"]) for row in summary()] == [("1", "")]
    assert "not evaluated" in Path("report/summary.md").read_text()


NAME = r'[a] & 50% $x_1^2$ #{\input} ~<|>"--é λ 中'


def test_a_name_stays_text_in_latex():
    store("1", 1, NAME)
    summary()
    text = Path("report/summary.tex").read_text()
    assert r"{[}a] \& 50\% \$x\_1{\textasciicircum}2\$ \#\{{\textbackslash}input\}" in text
    assert r"-{}-\'e \ensuremath{\lambda} {[}U+4E2D]" in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no LaTeX")
def test_the_tables_compile():
    store("1", 1, NAME)
    summary()
    tables = r"\input{report/summary.tex} \input{report/aggregate.tex}"
    opening = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    Path("paper.tex").write_text(opening + tables + r"\end{document}")
    subprocess.run(
        ["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper.tex"], check=True
    )
    assert Path("paper.pdf").read_bytes().startswith(b"%PDF")
