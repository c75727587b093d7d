"""Hindsight replay turns itself on only where it need not guess, and then helps."""

import itertools

import jitrl
import pytest
from goal_envs import Maze
from helpers import SMALL, kwargs, metrics, read, run, summary, train
from jitrl.algos import sac

SHAPES = list(itertools.product(["sparse", "dense"], [0.0, -1.0], [False, True]))


def announcement(flags):
    resolved = sac.seams().resolve_flags(flags.split("|"))
    env = sac.make_env(resolved, 0)
    description = env.describe()
    env.close()
    assert ("hindsight replay on" in description) == (resolved.her_goals == 4)
    return description


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("goal_envs:Point", "replay on"),
        ("goal_envs:Point|--actor-keys|observation|desired_goal", "replay on"),
        ("goal_envs:Point|--actor-keys|observation", "does not see desired_goal"),
        ("goal_envs:Point|--action-repeat|2", "actions are repeated"),
        ("goal_envs:Point|--env-kwargs|{'reward': 'dense'}", "its reward is dense"),
        ("goal_envs:Point|--env-kwargs|{'reward': 'dense', 'tells_endings': True}", "replay on"),
        ("goal_envs:Point|--env-kwargs|{'reads': 'get'}", "reads info"),
        ("goal_envs:Point|--env-kwargs|{'reads': 'index'}", "reads info"),
        ("goal_envs:Pictures", "not vectors"),
        ("goal_envs:JaxPoint|--env-backend|jax", "replay on"),
        ("FetchPushDense-v4", "replay on"),
        ("HandReach-v3", "replay on"),
        ("PointMaze_UMaze-v3", "replay on"),
        ("HandManipulateBlock-v1", "offers no compute_reward"),
    ],
)
def test_the_first_line_says_whether_it_is_on_and_why_not(flags, words):
    assert words in announcement(f"--num-envs|1|--env-id|{flags}")


@pytest.mark.parametrize(
    "task",
    [
        "goal_envs:Pictures",
        f"goal_envs:Point {kwargs(reads='index')}",
        "HandReachDense-v3",
        f"PointMaze_OpenDense-v3 {kwargs(continuing_task=False)}",
    ],
)
def test_it_trains_either_way(task):
    """Where it is on, every real reward is checked against the one that it would compute."""
    assert metrics(train("sac", f"--env-id {task} --total-timesteps 64 --eval-episodes 0"))


def test_a_goal_that_the_actor_cannot_see_is_never_relabelled(capsys):
    flags = f"{SMALL['sac']} --env-id goal_envs:Point --total-timesteps 64 --her-goals 4"
    assert run("sac", f"{flags} --actor-keys observation") == 2
    assert "Add it to --actor-keys" in capsys.readouterr().err


def test_a_task_s_methods_are_not_called_on_an_instance_that_trains():
    train("sac", "--env-id goal_envs:Maze --total-timesteps 64 --eval-episodes 0")
    assert Maze.judged and not Maze.judged & Maze.stepped


def test_a_run_that_meets_another_reward_goes_on_as_advised_and_is_marked(capsys):
    task = f"--env-id goal_envs:Point {kwargs(knock_at=30)} --total-timesteps 96"
    assert run("sac", f"{SMALL['sac']} {task} --run-dir run") == 2
    assert "give --her-goals 0, which --resume takes too" in capsys.readouterr().err
    assert run("sac", "--resume run --her-goals 2") == 2
    assert run("sac", "--resume run --her-goals 0") == 0
    assert read("run/result.json")["env_steps"] == 96
    assert "had --her-goals turned off" in summary("run")[0]["remarks"]


@pytest.mark.slow
@pytest.mark.parametrize(("reward", "shift", "ends"), SHAPES)
def test_with_the_defaults_a_goal_task_of_any_shape_is_solved(reward, shift, ends):
    """A positive dense reward that ends at the goal pays for staying just outside it."""
    task = dict(reward=reward, shift=shift, ends=ends, tells_endings=ends)
    task["bonus"] = 20.0 if (reward, shift, ends) == ("dense", 0.0, True) else 0.0
    small = dict(hidden_sizes=[32, 32], batch_size=64, updates_per_step=0.5, learning_rate=3e-3)
    trained = jitrl.train(
        "sac",
        env_id="goal_envs:Point",
        env_kwargs=task,
        total_timesteps=6000,
        eval_episodes=30,
        **small,
    )
    assert trained.metrics[-1]["eval/success_rate"] >= 0.9
