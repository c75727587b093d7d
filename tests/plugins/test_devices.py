"""One run over two devices."""

from functools import partial

import jax
import numpy as np
import pytest
from helpers import ALGORITHMS, SMALL, edited, metrics, read, run, train
from jax.sharding import Mesh, PartitionSpec
from jitrl.algos import ppo, sac
from jitrl.plugins.iteration import ShardedProgram, padded_plan, split_replay

KEY = jax.random.PRNGKey(0)
TASK = "--env-id rich_envs:JaxNoise --env-backend jax"


def on_two_devices(function, *axes):
    mesh = Mesh(np.array(jax.devices()[:2]), "devices")
    return jax.jit(
        jax.shard_map(
            function, mesh=mesh, in_specs=axes, out_specs=PartitionSpec(), check_vma=False
        )
    )


def start(module, **settings):
    flags = module.seams().Flags(
        env_id="rich_envs:JaxNoise", env_backend="jax", num_envs=4, **settings
    )
    env = module.make_env(flags, 0)
    return flags, env, module.compile_init(flags, env)(0)


def assert_same(first, second):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6), first, second)


def test_ppo_s_gradients_kl_and_statistics_equal_one_device_s_on_the_same_data():
    settings = dict(hidden_sizes=(4,), num_minibatches=1, update_epochs=3, desired_kl=1e-4)
    flags, env, learner = start(ppo, **settings)
    random = np.random.default_rng(0)
    seen, action = random.standard_normal((24, 2), "f"), random.standard_normal((24, 1), "f")
    valid = np.arange(24) >= 7  # so that the devices have unequal numbers
    batch = ppo.Batch(seen, None, action, *random.standard_normal((3, 24), "f"), valid)

    def learn(batch):
        moments = learner.agent.observation_moments.update(batch.observation, batch.valid)
        after, metrics = ppo.update(flags, env, learner, batch, 0.0, KEY)
        return after.agent, after.optimiser_state, metrics, moments[:3]

    assert_same(on_two_devices(learn, PartitionSpec("devices"))(batch), jax.jit(learn)(batch))


def test_sac_s_gradients_and_reward_scale_equal_one_device_s_on_the_same_data():
    flags, env, learner = start(sac, hidden_sizes=(4,), buffer_size=64)
    random = np.random.default_rng(0)
    seen, following = map(env.split, random.standard_normal((2, 24, 2), "f"))
    action, noise = random.uniform(-1, 1, (2, 24, 1)).astype("f")
    batch = sac.Batch(seen, action, *random.random((2, 24), "f"), following, np.arange(24) >= 7)

    def learn(batch, noise):
        scale = learner.agent.reward_scale.update(env, batch.reward, batch.valid)
        after, of_critics = sac.update_critics(flags, env, 0.01, learner, batch, noise)
        after, of_actor = sac.update_actor(flags, env, 0.01, after, batch, noise)
        gradients = (after.critic_optimiser.mu, after.actor_optimiser.mu)
        return gradients, of_critics, of_actor, scale.apply(1.0)

    split = on_two_devices(learn, *[PartitionSpec("devices")] * 2)
    assert_same(split(batch, noise), jax.jit(learn)(batch, noise))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_run_resumes_on_another_number_of_devices(name, capsys):
    task = "--env-id tiny_envs:TwoRoads --env-backend jax" if name == "dqn" else TASK
    folder = train(name, f"{task} --devices 2 --total-timesteps 64")
    assert "2 x cpu" in capsys.readouterr().out
    assert run(name, f"--resume {folder} --devices 1 --total-timesteps 96") == 0
    assert [row["step"] for row in metrics(folder)] == [16, 32, 48, 64, 80, 96]
    assert read(folder / "config.json")["earlier_machines"][0]["devices"] == 2


def test_each_device_holds_half_of_the_buffer_and_draws_its_own_steps():
    flags = sac.seams().resolve_flags(f"{SMALL['sac']} {TASK} --devices 2".split())
    env = sac.seams().make_training_env(flags, 0)
    learner, replay = split_replay(sac.seams().compile_init(flags, env)(0, None))
    assert {shard.data.shape for shard in replay.rows.reward.addressable_shards} == {(256, 1)}
    program, state = ShardedProgram(sac, sac.seams().layout), env.reset()
    _, replay, *_ = program.jitted(state)(
        *program.place(learner, replay, state), padded_plan([0]), 1
    )
    for values in (replay.rows.action, replay.rows.observation):
        assert (values[:8, 0] != values[:8, 1]).all()


def test_a_copy_whose_devices_drift_apart_is_stopped(capsys):
    line = "env.mean_over_devices((gradients, metrics), minibatch.valid.sum())"
    module = edited("ppo", (line, "gradients, metrics"))
    assert run(module, f"{SMALL['ppo']} {TASK} --devices 2 --total-timesteps 64") == 2
    assert "came to differ" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--env-id Pendulum-v1 --devices 2", "splits a JAX environment"),
        (f"{TASK} --devices 2 --num-envs 3", "equal share"),
        (f"{TASK} --devices 4", "more than the 2"),
    ],
)
def test_devices_that_cannot_be_used_is_refused(flags, words, capsys):
    assert run("ppo", flags) == 2
    assert words in capsys.readouterr().err
