"""The mistakes that recurrent PPO is known for. Each check is also shown a file that has one."""

from functools import partial

import helpers
import jax
import jitrl
import numpy as np
import pytest
from helpers import SMALL, edited, read, run
from jitrl.algos import ppo_recurrent

KEY = jax.random.PRNGKey(0)
TASK = dict(env_id="rich_envs:JaxNoise", env_backend="jax", actor_keys=("seen",))
SIZES = dict(num_envs=4, num_steps=16, num_minibatches=2, update_epochs=1, memory_size=4)


def start(module):
    """With weights that are large enough for the memory to matter, and that do not move."""
    flags = module.seams().Flags(
        hidden_sizes=(), normalise_observations=False, learning_rate=1e-30, **TASK, **SIZES
    )
    env = module.make_env(flags, 0)
    agent = jax.eval_shape(partial(module.init_agent, flags, env), KEY)
    random = np.random.default_rng(0)
    weights = jax.tree.map(lambda like: random.standard_normal(like.shape, "f"), agent.weights)
    weights["params"]["log_std"] *= 0
    agent = module.Agent(weights, module.Moments.empty((2,)), module.Moments.empty(()))
    return flags, env, module.init_learner(flags, env, agent, KEY)


def check_that_the_update_replays_the_rollout(module):
    flags, env, learner = start(module)
    state, iterate = env.reset(), jax.jit(partial(module.iterate, flags, env))
    for _ in range(3):
        learner, state, steps, metrics = iterate(learner, state, np.float32(0))
        assert steps.done.any() and metrics["loss/approx_kl"] < 1e-7


def check_that_each_value_is_that_of_its_own_episode_so_far(module):
    """The last observation's too, from which a time limit bootstraps."""
    flags, env, learner = start(module)
    collect = jax.jit(partial(module.collect, flags, env))
    _, decisions, steps, _, _ = jax.device_get(collect(learner, env.reset())[-1])
    assert steps.truncated[:-1].any() and steps.terminated[:-1].any()
    predict = jax.jit(partial(ppo_recurrent.predict_step, flags, env, learner.agent))
    memory = np.zeros((4, 4), "f")
    for now in range(16):
        if now >= 2:  # An episode that ended two steps ago has had its last observation since.
            memory = np.where(steps.done[now - 2, :, None], 0, memory)
        seen = decisions.inputs.observation[now]
        _, value, memory = predict(memory, ppo_recurrent.Inputs(seen, None, np.ones(4, bool)))
        np.testing.assert_allclose(decisions.value[now], value, atol=1e-5)


def check_that_the_secret_never_reaches_an_action(module):
    flags, env, learner = start(module)
    seen = np.random.default_rng(1).standard_normal((6, 2), "f")
    other = seen.copy()
    other[:, env.layout["secret"]] += 1
    act = jax.jit(partial(module.probe_actions, flags, env, learner.agent))
    np.testing.assert_array_equal(act(seen), act(other))


REPLAYS = check_that_the_update_replays_the_rollout
VALUES = check_that_each_value_is_that_of_its_own_episode_so_far
SECRET = check_that_the_secret_never_reaches_an_action
MISTAKES = {
    "the update starts from no memory": (
        REPLAYS,
        "array[indices[index]], learner",
        "0 * array[:2], learner",
    ),
    "the update resets a step late": (
        REPLAYS,
        "=decisions.inputs,",
        "=decisions.inputs._replace(continues=jnp.roll(decisions.inputs.continues, 1, 0)),",
    ),
    "the memory is never reset": (VALUES, "select(continues, memory, fresh)", "memory"),
    "a time limit forgets": (VALUES, "continues=step.valid)", "continues=step.valid & ~step.done)"),
    "the memory sees all": (
        SECRET,
        "(memory, seen, continues)",
        "(memory, senses.vector, continues)",
    ),
}


@pytest.mark.parametrize("check", [REPLAYS, VALUES, SECRET])
def test_our_file_passes(check):
    check(ppo_recurrent)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_is_caught(mistake):
    check, old, new = MISTAKES[mistake]
    module = edited("ppo_recurrent", (old, new))
    with pytest.raises(AssertionError):
        check(module)


def test_a_cue_is_remembered_in_training_in_evaluation_and_when_loaded():
    flags = "--env-id rich_envs:JaxCue --env-backend jax --num-steps 14 --memory-size 16"
    assert (
        run("ppo_recurrent", f"{flags} --total-timesteps 20k --eval-episodes 40 --run-dir run") == 0
    )
    assert read("run/result.json")["eval_return_mean"] == 1
    policy = jitrl.load_policy("run")
    _, memory = policy.step([[1.0], [1.0], [-1.0]], None)
    memory[1] = 0  # That episode starts again, with the other cue.
    _, restarted = policy.step([[0.0], [-1.0], [0.0]], memory)
    np.testing.assert_allclose(restarted[1], memory[2], atol=1e-6)
    for _ in range(5):
        action, memory = policy.step(np.zeros((3, 1)), memory)
    assert action[[0, 2]].tolist() == [1, 0]
    with pytest.raises(jitrl.UsageError, match="has a memory"):
        policy([0.0])


def test_a_copy_can_swap_in_a_cell_whose_memory_is_a_tuple():
    module = edited(
        "ppo_recurrent",
        ("return jnp.zeros((size, settings.memory_size))", "return (jnp.ones((size, 4)),) * 2"),
        ("cell: GRU, memory", "cell: Any, memory"),
        ("through_time(GRU(),", "through_time(nn.LSTMCell(4),"),
    )
    flags = "--env-id rich_envs:JaxCue --env-backend jax --num-envs 4 --num-steps 8"
    assert run(module, f"{flags} --total-timesteps 32 --run-dir run") == 0
    policy = jitrl.load_policy("run", script="mine.py")
    assert policy.step([1.0], None)[1].shape == (1 + 2 * 4,)


def test_seeds_train_together_and_are_played_under_another_condition():
    task = f"--env-ids rich_envs:JaxNoise --env-backend jax {SMALL['ppo_recurrent']}"
    grid = "--seeds 1 2 --seeds-per-process 2 --total-timesteps 32 --out grid"
    assert helpers.jitrl(f"run --algorithms ppo_recurrent {task} {grid}") == 0
    assert helpers.jitrl("evaluate grid --eval-sample") == 0
    rows = [(row["finished"], row["condition"]) for row in helpers.summary()]
    assert rows == [("2", ""), ("2", "sample=True")]
