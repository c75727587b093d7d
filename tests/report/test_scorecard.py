"""The scorecard's suites, and the published scores that the report shows beside them."""

import csv
from pathlib import Path

import envpool
import numpy as np
import pytest
from helpers import summary
from jitrl.driver.suite import make_plan
from jitrl.report.published import scores_for
from jitrl.script.check_flags import resolve_settings
from stored_runs import store


def experiments(family):
    return make_plan(f"scorecard-{family}", {}, {}).experiments


@pytest.mark.parametrize(
    ("method", "mean"), [("SAC (TD-MPC2's, a weak run)", 655), ("SimbaV2", 874)]
)
def test_published_scores_cover_the_21_tasks_and_have_their_published_means(method, mean):
    tasks = [each.env_id for each in experiments("dmc")]
    scores = [each.score for task in tasks for each in scores_for(task) if each.method == method]
    assert len(set(tasks) & set(envpool.list_all_envs())) == len(scores) == 21
    assert np.mean(scores) == pytest.approx(mean, abs=0.6)


def test_sac_is_left_out_exactly_where_actions_are_discrete():
    plan = experiments("classic")
    tasks = {each.env_id for each in plan if each.name == "ppo"}
    boxes = {
        task for task in tasks if hasattr(envpool.make_spec(task).gymnasium_action_space, "low")
    }
    assert {each.env_id for each in plan if each.name == "sac"} == boxes != tasks


def test_deepmind_control_and_gym_mujoco_get_their_own_family_s_preset():
    first = [experiments(family)[0] for family in ("dmc", "mujoco")]
    dmc, gym = resolve_settings([[str(each.script), *each.arguments(1)] for each in first])
    assert (dmc["action_repeat"], dmc["num_critics"], dmc["time_budget"]) == (3, 1, 120)
    assert (gym["action_repeat"], gym["num_critics"], gym["time_budget"]) == (1, 2, 300)


def test_sac_s_discount_on_gym_mujoco_follows_how_long_a_step_lasts():
    script = str(experiments("mujoco")[0].script)
    # These have 125, 25, 20 and 20 steps a second.
    tasks = ["Hopper-v4", "Swimmer-v5", "InvertedDoublePendulum-v5", "Pusher-v5"]
    commands = [[script, "--env-id", task] for task in tasks]
    commands.append([script, "--env-id", "Ant-v5", "--gamma", "0.9"])
    discounts = [settings["gamma"] for settings in resolve_settings(commands)]
    assert discounts == [0.993, 0.993, 0.97, 0.97, 0.9]


def test_the_report_shows_published_scores_beside_an_unaltered_task_alone():
    store("1", 700, "plain", env_id="CheetahRun-v1", action_repeat=2)
    store("2", 990, "light", env_id="CheetahRun-v1", env_kwargs={"frame_skip": 4})
    store("3", 5, "own", env_id="mine:CheetahRun-v1")
    Path("grid/1/result.json").write_text(
        '{"status": "finished", "eval_return_mean": 700, "env_steps": 5000}'
    )
    summary()
    sac, simba = csv.DictReader(Path("report/published.csv").read_text().splitlines())
    assert (sac["algorithm"], sac["final_return"], sac["simulator_steps"]) == (
        "plain",
        "700.0",
        "10000",
    )
    assert (sac["published_score"], simba["published_score"]) == ("730", "920")
    assert (sac["published_steps"], sac["published_task_version"]) == ("1000000", "dm_control")
    assert Path("report/summary.md").read_text().count("a weak run) 730, SimbaV2 920") == 1
    assert "nicklashansen/tdmpc2" in Path("report/index.html").read_text()
