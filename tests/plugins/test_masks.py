"""An illegal action is never sent. The environments raise at one, so a finished run shows that."""

import json
import pickle

import jax
import jitrl
import numpy as np
import pytest
from gymnasium import spaces
from helpers import SMALL, first_evaluation_return, kwargs, metrics, read, run, train
from jitrl.algos import ppo
from jitrl.plugins.spaces import SpaceMap
from rich_envs import Gate

GATE = "--env-id rich_envs:Gate --total-timesteps 48"


@pytest.mark.parametrize(
    ("name", "where", "parts", "flags", "source"),
    [
        ("ppo", "observation", [5], "--actor-keys noise", "observation['action_mask']"),
        ("ppo", "action_mask", [3, 5], "--action-repeat 3 --eval-sample", "info['action_mask']"),
        ("dppo", "legal_action_mask", [5], "--frame-stack 2", "info['legal_action_mask']"),
        ("ppo_recurrent", "method", [3, 5], "", "action_masks()"),
        (
            "ppo",
            "method",
            [5],
            "--async-envs --env-wrappers gymnasium.wrappers:RecordEpisodeStatistics",
            "action_masks()",
        ),
    ],
)
def test_a_mask_is_found_and_heeded(name, where, parts, flags, source, capsys):
    train(name, f"{GATE} {kwargs(where=where, parts=parts)} {flags}")
    assert f"masked by {source}" in capsys.readouterr().out.splitlines()[0]
    policy = pickle.loads(pickle.dumps(jitrl.load_policy("run")))
    env = Gate(where, parts)
    for episode in range(4):
        observation, _ = env.reset(seed=episode)
        memory = None
        for _ in range(5):
            mask = None if where == "observation" else env.mask
            action, memory = policy.step(observation, memory, mask, sample=episode > 0)
            observation, *_ = env.step(action)


def test_the_update_uses_the_rollout_s_mask():
    """Two of five actions are legal, and a new policy is uniform."""
    first = metrics(train("ppo", f"{GATE} --learning-rate 1e-9"))[0]
    assert first["loss/entropy"] == pytest.approx(np.log(2), abs=1e-3)
    assert first["loss/approx_kl"] == pytest.approx(0, abs=1e-6)


def test_a_loaded_policy_asks_for_its_mask_and_then_plays_as_its_run_did():
    folder = train("ppo", f"{GATE} --eval-episodes 1")
    policy, env = jitrl.load_policy(folder), Gate()
    score = first_evaluation_return(env, lambda seen: policy(seen, action_mask=env.mask))
    assert [score] == read(folder / "result.json")["eval_returns"]
    assert policy(np.zeros((5, 1)), action_mask=np.eye(5).tolist()).tolist() == [0, 1, 2, 3, 4]
    for mask, words in [(None, "needs the mask"), ([0] * 5, "no action"), ([1] * 4, "shape")]:
        with pytest.raises(jitrl.UsageError, match=words):
            policy([0.0], action_mask=mask)


def test_a_jax_state_s_mask_is_that_of_the_action_to_come():
    folder = train("ppo", "--env-id rich_envs:JaxGate --env-backend jax --total-timesteps 32")
    assert metrics(folder)[-1]["train/episode_return"] == 4
    assert read(folder / "result.json")["eval_returns"] == [4, 4]


def test_envpool_s_knapsack_takes_items_until_none_fits():
    """An illegal item would end the episode at once."""
    folder = train("ppo", "--env-id Knapsack-v1 --total-timesteps 16 --eval-episodes 4")
    assert min(read(folder / "result.json")["eval_returns"]) > 6


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (kwargs(fault="shape"), 2, "Make it 5 booleans"),
        (kwargs(fault="empty"), 2, "allowed no action in mid-episode"),
        ("--no-action-masks", 1, "an illegal action"),
    ],
)
def test_a_mask_that_cannot_be_used_is_refused(flags, status, words, capsys):
    assert run("ppo", f"{SMALL['ppo']} {GATE} {flags}") == status
    assert words in capsys.readouterr().err


def test_a_run_that_was_stored_before_there_were_masks_ignores_them(capsys):
    taxi = "--env-id Taxi-v4 --env-backend gymnasium --eval-episodes 0"
    path = train("ppo", f"{taxi} --no-action-masks --total-timesteps 16") / "config.json"
    config = read(path)
    del config["settings"]["action_masks"], config["needs_jitrl"]
    path.write_text(json.dumps(config))
    assert run("ppo", "--resume run --total-timesteps 32") == 0
    assert "masked" not in capsys.readouterr().out
    assert metrics("run")[-1]["loss/entropy"] == pytest.approx(np.log(6), abs=0.01)


def test_a_mask_over_all_combinations_makes_one_choice_of_them():
    seen = spaces.Dict(action_mask=spaces.MultiBinary([3, 4]))
    mapping = SpaceMap(seen, spaces.MultiDiscrete([3, 4]))
    mask = np.zeros((1, 3, 4))
    mask[0, 2, 1] = 1
    agent = ppo.init_agent(ppo.Settings(), mapping, jax.random.PRNGKey(0))
    legal = mapping.encode_mask(mask, (1,)) > 0
    action = ppo.act(ppo.Settings(), mapping, agent, mask.reshape(1, -1), action_mask=legal)
    assert mapping.decode(np.asarray(action)).tolist() == [[2, 1]]
