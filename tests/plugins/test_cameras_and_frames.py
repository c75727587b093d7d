"""Images beside vectors, stacked frames, and wrappers with arguments."""

import subprocess
import sys

import gymnasium
import jitrl
import numpy as np
import pytest
from helpers import arrays, checkpoints, first_evaluation_return, play, read, run, train
from jitrl.algos import ppo
from jitrl.plugins.envpool_envs import import_envpool
from jitrl.plugins.spaces import SpaceMap
from rich_envs import Studio


def with_memory(policy):
    memory = None

    def act(observation):
        nonlocal memory
        action, memory = policy.step(observation, memory)
        return action

    return act


@pytest.mark.parametrize("name", ["dppo", "sac", "ppo_recurrent"])
def test_the_actor_sees_its_camera_and_its_vector_and_no_secret(name):
    flags = "--env-id rich_envs:Studio --actor-keys camera joints --frame-stack 2"
    folder = train(name, f"{flags} --total-timesteps 64 --eval-episodes 1")
    stored = arrays(checkpoints(folder)[-1])
    assert stored["agent/observation_moments/mean"].shape == (6,)  # No pixel is normalised.
    policy, env = jitrl.load_policy(folder), Studio()
    score = first_evaluation_return(env, with_memory(policy))  # which is never shown the secret
    assert score == pytest.approx(read(folder / "result.json")["eval_return_mean"], abs=1e-5)
    one, other = env.observe(), env.observe()
    for key in ("camera", "joints"):
        assert policy.step(one, None)[0] != policy.step(one | {key: other[key]}, None)[0]
    with pytest.raises(jitrl.UsageError, match=r"policy\.step"):
        policy(one)


def test_the_layout_finds_each_key_in_the_newest_frame():
    space = Studio.observation_space
    mapping = SpaceMap(space, Studio.action_space, ppo.seams().Flags(frame_stack=2))
    first, second = (mapping.encode(space.sample() | {"secret": np.ones(1) * n}) for n in (1, 2))
    vector = np.concatenate([first.vector, second.vector])
    assert vector[mapping.layout["secret"]] == [2] and len(vector[mapping.layout["joints"]]) == 2
    assert first.images[0].dtype == np.uint8 and mapping.image_shapes == [(36, 36, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["runpy", "envpool, runpy"])
def test_one_picture_an_action_is_the_last_that_envpool_would_have_drawn(imports):
    """Also in a program that has imported envpool itself, which binds it to another EGL."""
    program = f"import {imports}; runpy.run_path({__file__!r})['compare_with_envpool_s_pictures']()"
    subprocess.run([sys.executable, "-c", program], check=True)


def compare_with_envpool_s_pictures():
    options = dict(from_pixels=True, render_width=48, render_height=40, render_camera_id=0)
    options["max_episode_steps"] = 5  # so that an episode ends among an action's repeats
    task = dict(env_id="CartpoleSwingup-v1", env_backend="envpool", env_kwargs=options)
    env = ppo.make_env(ppo.seams().Flags(num_envs=2, action_repeat=3, **task), seed=4)
    steps = play(env, np.ones((5, 2, 1), "float32"))
    env.close()

    plain = import_envpool().make_gymnasium(task["env_id"], num_envs=2, seed=4, **options)
    plain.reset()
    for now, repeats in enumerate([3, 2, 1, 3, 2]):  # The third is the reset.
        results = [plain.step(np.ones((2, 1))) for _ in range(repeats)]
        pictures, rewards, *_ = zip(*results, strict=True)
        np.testing.assert_array_equal(steps.observation[now], pictures[-1].transpose(0, 2, 3, 1))
        np.testing.assert_allclose(steps.reward[now], sum(rewards) * (now != 2), rtol=1e-5)
    plain.close()
    assert (steps.observation[0] != steps.observation[1]).any()


@pytest.mark.parametrize(
    "task",
    [
        dict(env_id="tiny_envs:Counter-v0", env_backend="gymnasium"),
        dict(env_id="tiny_envs:JaxCounter", env_backend="jax", action_repeat=2),
        dict(env_id="Pendulum-v1", env_backend="envpool", env_kwargs={"max_episode_steps": 3}),
    ],
)
def test_a_stack_holds_the_episode_s_last_frames_and_none_of_another(task):
    def steps_with(frames):
        env = ppo.make_env(ppo.seams().Flags(num_envs=1, frame_stack=frames, **task), seed=0)
        return play(env, np.zeros((11, 1, 1), "float32"))

    single, stacked = steps_with(1), steps_with(3)
    first_start = np.flatnonzero(~single.valid[:, 0])[0]
    for now in range(first_start, 11):
        frame = single.observation[now, 0]
        if not single.valid[now, 0]:
            frames = [frame] * 3
        frames = [*frames[1:], frame]
        np.testing.assert_array_equal(stacked.observation[now, 0], np.concatenate(frames))


def test_a_wrapper_takes_literals():
    wrapper = "'gymnasium.wrappers:FrameStackObservation(stack_size=3, padding_type=\"zero\")'"
    train("ppo", f"--env-id tiny_envs:Counter-v0 --env-wrappers {wrapper} --total-timesteps 16")
    expected = gymnasium.wrappers.FrameStackObservation(gymnasium.make("Counter-v0"), 3)
    assert jitrl.load_policy("run").observation_space == expected.observation_space
    assert run("ppo", "--watch run") == 0


@pytest.mark.parametrize("call", ["(open('ran', 'w'))", "(3)(4)", "(**{'a': 1})", "(size=three)"])
def test_nothing_else_is_evaluated(call, capsys, tmp_path):
    wrapper = f'"gymnasium.wrappers:FrameStackObservation{call}"'
    assert run("ppo", f"--env-id tiny_envs:Counter-v0 --env-wrappers {wrapper}") == 2
    assert "must be Python literals" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
