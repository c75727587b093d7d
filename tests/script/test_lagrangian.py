"""The manual's recipe for PPO-Lagrangian, applied and run as it is written."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, edited, metrics, read, run

pytestmark = pytest.mark.slow

MANUAL = (ROOT / "docs" / "constraints.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


def side_of(diff, left_out):
    return "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != left_out)


def test_the_recipe_starts_from_a_plain_run_and_meets_its_limit(capsys):
    Path("car.py").write_text(blocks("python")[0])
    changes = [(side_of(diff, "+"), side_of(diff, "-")) for diff in blocks("diff")]
    lagrangian = edited("ppo", *changes, path="lagrangian.py")
    free, limited = (line.split(maxsplit=2)[2] for line in blocks("sh")[0].splitlines())
    assert run("ppo", free) == run(lagrangian, limited) == 0

    (not_loaded,) = re.findall("Not loaded.*", capsys.readouterr().out)
    assert "cost_critic" in not_loaded and "multiplier" in not_loaded
    assert "actor" not in not_loaded and "acts as that run did" in not_loaded
    assert metrics("runs/free")[-1]["eval/cost_sum"] > 60
    rows = metrics("runs/limited")
    assert rows[0]["train/cost_sum"] > 50
    assert np.mean([row["train/cost_sum"] for row in rows[-10:]]) == pytest.approx(25, rel=0.05)
    assert rows[-1]["eval/cost_sum"] == pytest.approx(25, rel=0.05)
    assert rows[-1]["train/multiplier"] == pytest.approx(1, abs=0.1)  # 1 / (2 * the best speed)
    assert read("runs/limited/result.json")["eval_return_mean"] > 48
