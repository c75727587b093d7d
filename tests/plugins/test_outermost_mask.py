"""The mask that counts is the one that the outermost wrapper offers, in any form."""

import importlib.util
import json

import gymnasium
import jitrl
import numpy as np
import pytest
from gymnasium import spaces
from helpers import SMALL, kwargs, read, run, train
from helpers import jitrl as command
from jitrl.algos import ppo
from jitrl.plugins.flags import PluginFlags
from jitrl.plugins.spaces import SpaceMap
from mask_envs import Door, Shield, draw_task

TINY = dict(num_envs=2, num_steps=8, num_minibatches=2, update_epochs=1, hidden_sizes=[8])
HAS_ONNX = importlib.util.find_spec("jax2onnx") is not None


def shield_of(env):
    while not isinstance(env, Shield):
        env = env.env
    return env


@pytest.mark.parametrize("seed", range(120))
def test_the_learner_is_handed_the_outermost_mask(seed):
    flags = ppo.seams().Flags(
        env_id="mask_envs:Drawn-v0", env_backend="gymnasium", env_kwargs={"seed": seed}, num_envs=1
    )
    env = ppo.make_env(flags, 0)
    shield = shield_of(env.source.envs.envs[0])
    mask = env.reset().last.action_mask
    for _ in range(3):
        assert mask[0][env.possible].tolist() == np.concatenate(shield.rows).tolist()
        mask = env.source.step_vector(mask.argmax(axis=-1)).action_mask


def onnx_policy(folder):
    import onnxruntime

    assert command(f"export {folder} --out policy.onnx") == 0
    session = onnxruntime.InferenceSession("policy.onnx")

    def act(observation, mask):
        feed = {}
        for given in session.get_inputs():
            if given.type == "tensor(bool)":
                value = mask
            else:
                value = observation
                for key in [] if given.name == "obs" else given.name.split("/"):
                    value = value[int(key) if key.isdigit() else key]
            feed[given.name] = np.asarray(value)[None]
        return session.run(["actions"], feed)[0][0]

    return act, session.get_modelmeta().custom_metadata_map


@pytest.mark.parametrize("seed", range(8))
def test_training_a_loaded_policy_and_onnx_all_keep_to_it(seed):
    """The shield raises at an action that it forbids."""
    train("ppo", f"--env-id mask_envs:Drawn-v0 {kwargs(seed=seed)} --total-timesteps 32")
    policy = jitrl.load_policy("run")
    exported = onnx_policy("run")[0] if HAS_ONNX and seed % 2 else None
    env = draw_task(seed)
    observation, _ = env.reset(seed=5)
    for _ in range(4):
        mask = np.concatenate(shield_of(env).rows)
        action = policy(observation, action_mask=mask if policy.needs_mask else None)
        if exported:
            assert (exported(observation, mask) == action).all()
        observation, *_ = env.step(action)


@pytest.mark.parametrize("sizes", [[2, 5], [2, 2]])
def test_a_mask_that_may_be_of_combinations_is_not_read_as_rows(sizes, capsys):
    flags = f"{SMALL['ppo']} --env-id mask_envs:Pairs --total-timesteps 32"
    assert run("ppo", f"{flags} {kwargs(sizes=sizes)}") == 2
    assert "combinations with a Discrete action" in capsys.readouterr().err
    assert run("ppo", f"{flags} {kwargs(sizes=sizes, as_one=True)}") == 0


def test_a_stored_run_still_reads_that_mask_as_rows():
    seen = spaces.Dict(action_mask=spaces.MultiBinary([2, 2]))
    mapping = SpaceMap(seen, spaces.MultiDiscrete([2, 2]), PluginFlags(spaces_version=1))
    assert mapping.encode_mask(np.eye(2)).tolist() == [[1, 0], [0, 1]]


def test_a_stored_run_on_whole_numbers_keeps_ignoring_a_method_s_mask(capsys):
    flags = "--env-id mask_envs:Floors --total-timesteps 16"
    path = train("ppo", f"{flags} --no-action-masks") / "config.json"
    config = read(path)
    del config["settings"]["spaces_version"], config["needs_jitrl"]
    config["settings"]["action_masks"] = True
    path.write_text(json.dumps(config))
    assert run("ppo", "--resume run --total-timesteps 32") == 0
    assert "masked" not in capsys.readouterr().out
    assert read(train("ppo", flags, "new") / "result.json")["eval_returns"] == [1, 1]


def test_a_wrapper_that_changes_only_one_of_two_masks_later_on_is_refused():
    class Late(gymnasium.Wrapper):
        def step(self, action):
            *result, info = self.env.step(action)
            return *result, info | {"action_mask": np.int8([1, 0])}

    class Both(gymnasium.Env):
        observation_space = spaces.Dict(action_mask=spaces.MultiBinary(2))
        action_space = spaces.Discrete(2)

        def reset(self, **_):
            return {"action_mask": np.int8([1, 1])}, {"action_mask": np.int8([1, 1])}

        def step(self, action):
            observation, info = self.reset()
            return observation, 0.0, False, False, info

    with pytest.raises(jitrl.UsageError, match="Change it in both"):
        jitrl.train("ppo", env=lambda: Late(Both()), total_timesteps=16, **TINY)


def test_following_the_usage_of_a_repeating_policy_gives_the_run_s_score():
    folder = train("ppo", "--env-id mask_envs:Door --action-repeat 2 --total-timesteps 16")
    policy = jitrl.load_policy(folder)
    advice = "Use each action for 2 steps, as in training, but choose anew as soon as the mask"
    assert advice in policy.usage
    act = policy
    if HAS_ONNX:
        act, metadata = onnx_policy(folder)
        assert advice in metadata["usage"]
    env = Door()
    (observation, _), total, is_over = env.reset(), 0, False
    while not is_over:
        action = act(observation, env.action_masks())
        for _ in range(2):
            if not is_over and env.action_masks()[action]:
                observation, reward, is_over, *_ = env.step(action)
                total += reward
    assert total == read(folder / "result.json")["eval_return_mean"] == 4
