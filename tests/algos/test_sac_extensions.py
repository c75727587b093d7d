"""Hindsight replay and pixels."""

from functools import partial

import jax
import numpy as np
import pytest
from helpers import SMALL, arrays, checkpoints, kwargs, read, run, train
from jitrl.algos import sac

KEY = jax.random.PRNGKey(0)


def collected(**settings):
    """A learner whose ring has wrapped around."""
    flags = sac.seams().Flags(
        env_backend="gymnasium", num_envs=2, num_steps=25, hidden_sizes=(4,), **settings
    )
    env = sac.make_env(flags, 0)
    learner = jax.jit(lambda: sac.init_learner(flags, env, sac.init_agent(flags, env, KEY), KEY))()
    state, collect = env.reset(), jax.jit(partial(sac.collect, flags, env))
    store = jax.jit(partial(sac.store, flags, env))
    for _ in range(3):
        learner, state, rollout = env.source.call(collect, learner, state)
        learner = store(learner, rollout)
    return flags, env, learner


def relabelled_batch(flags, env, learner, windows):
    real = learner.replay.transitions(windows, flags.gamma, 1)
    return jax.device_get(sac.relabel(flags, env, learner, windows, real, KEY))


@pytest.mark.parametrize("ends", [False, True])
def test_a_relabelled_window_is_what_its_episode_would_have_given_for_that_goal(ends):
    task = dict(env_id="rich_envs:Line", env_kwargs={"ends": ends})
    flags, env, learner = collected(buffer_size=120, her_goals=4, gamma=0.5, **task)
    windows = learner.replay.draw(flags, 1, 400, KEY)
    batch = relabelled_batch(flags, env, learner, windows)
    rows, relabelled = jax.device_get(learner.replay.rows), []
    for index in np.flatnonzero(batch.valid):
        place, copy = int(windows.places[0, index]), int(windows.envs[index])
        future = []
        while (place := (place + 1) % 60) != learner.replay.position and rows.valid[place, copy]:
            future.append(rows.observation[place, copy])
        goal = batch.observation.vector[index, 1]
        relabelled.append(goal != future[0][1])
        assert not relabelled[-1] or goal in [achieved for achieved, _, _ in future]
        total, discount = 0, 1
        for last in future[:3]:
            is_reached = abs(last[0] - goal) <= 0.2
            total, discount = total - discount * (not is_reached), discount / 2
            if ends and is_reached:
                discount = 0
                break
        assert (batch.reward[index], batch.discount[index]) == (total, discount)
        assert batch.next_observation.vector[index].tolist() == [last[0], goal, last[2]]
    assert np.mean(relabelled) == pytest.approx(0.8, abs=0.06)


@pytest.mark.parametrize("shift", [0.0, -1.0])
def test_hindsight_adds_no_termination_to_a_task_that_never_showed_one(shift):
    task = dict(env_id="rich_envs:DenseLine", env_kwargs={"shift": shift})
    flags, env, learner = collected(buffer_size=120, her_goals=4, **task)
    windows = learner.replay.draw(flags, 1, 400, KEY)
    batch = relabelled_batch(flags, env, learner, windows)
    assert batch.valid.sum() > 200
    assert (batch.discount[batch.valid] >= 0.99**3 - 1e-6).all()


@pytest.mark.parametrize("task", ["rich_envs:Line", "FetchPush-v4"])
def test_hindsight_is_on_where_there_are_goals(task):
    folder = train("sac", f"--env-id {task} --total-timesteps 64 --eval-episodes 0")
    assert read(folder / "config.json")["settings"]["her_goals"] == 4
    assert run("sac", f"--resume {folder} --total-timesteps 80") == 0


def test_a_reward_function_that_is_not_the_task_s_is_refused(capsys):
    assert run("sac", f"{SMALL['sac']} --env-id rich_envs:Line {kwargs(tip=0.25)}") == 2
    assert "where its compute_reward gives" in capsys.readouterr().err


def test_the_buffer_keeps_each_frame_once_and_gives_back_the_stacks_that_were_seen():
    _, _, learner = collected(env_id="tiny_envs:Counter-v0", buffer_size=120, frame_stack=3)
    replay = learner.replay
    assert replay.rows.observation.shape == (60, 2, 1)
    windows = replay.draw(sac.Settings(num_envs=2), 3, 200, KEY)
    stacks = {tuple(stack) for stack in replay.transitions(windows, 1, 3).observation.tolist()}
    assert stacks == {(0, 0, 0), (0, 0, 1), (0, 1, 2), (1, 2, 3)}


def test_a_shift_moves_each_image_by_itself_and_repeats_its_edge():
    image = np.arange(49, dtype="uint8").reshape(7, 7, 1)
    (shifted,) = sac.shift_at_random((np.stack([image] * 200),), 1, KEY)
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)], mode="edge")
    crops = {padded[y : y + 7, x : x + 7].tobytes() for y, x in np.ndindex(3, 3)}
    assert {each.tobytes() for each in np.asarray(shifted)} == crops


@pytest.mark.parametrize(
    ("cut", "size", "stride"),
    [
        (partial(sac.tiles, size=4), 4, 4),
        (partial(sac.patches, size=3, stride=2), 3, 2),
        (partial(sac.patches, size=3, stride=1), 3, 1),
    ],
)
def test_a_dense_layer_on_patches_is_a_convolution(cut, size, stride):
    random = np.random.default_rng(0)
    images = random.normal(size=(2, 14, 19, 3)).astype("float32")
    kernel = random.normal(size=(size, size, 3, 5)).astype("float32")
    expected = jax.lax.conv_general_dilated(
        images, kernel, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    np.testing.assert_allclose(cut(images) @ kernel.reshape(-1, 5), expected, atol=1e-4)


def test_pixels_stay_bytes_train_the_encoder_and_resume():
    task = f"--env-id tiny_envs:Spaces-v0 {kwargs(observations='image')} --eval-episodes 0"
    folder = train("sac", f"{task} --total-timesteps 48")
    assert run("sac", f"--resume {folder} --total-timesteps 64") == 0
    before, after = map(arrays, checkpoints(folder))
    name = "agent/critics/encoders/params/Dense_0/kernel"
    assert abs(after[name] - before[name]).max() > 1e-5
    frames = arrays(folder / "checkpoints/replay.npz")["replay/rows/observation"]
    assert (frames.shape, frames.dtype) == ((32, 2, 40, 40, 3), np.uint8)
