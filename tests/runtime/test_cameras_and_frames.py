"""Images beside vectors, stacked frames, and wrappers with arguments."""

import gymnasium
import jitrl
import numpy as np
import pytest
from helpers import arrays, checkpoints, first_evaluation_return, play, read, run, train
from jitrl.algos import ppo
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
    mapping = ppo.SpaceMap(space, Studio.action_space, ppo.Flags(frame_stack=2))
    first, second = (mapping.encode(space.sample() | {"secret": np.ones(1) * n}) for n in (1, 2))
    vector = np.concatenate([first.vector, second.vector])
    assert vector[mapping.layout["secret"]] == [2] and len(vector[mapping.layout["joints"]]) == 2
    assert first.images[0].dtype == np.uint8 and mapping.image_shapes == [(36, 36, 2)]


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
        env = ppo.Environment(ppo.Flags(num_envs=1, frame_stack=frames, **task), seed=0)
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
