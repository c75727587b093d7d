"""An algorithm reads `info` at each step through INFO_KEYS."""

import jax
import numpy as np
import pytest
from helpers import play
from jitrl.algos import ppo


def steps_of(count, **flags):
    env = ppo.make_env(ppo.seams().Flags(num_envs=2, **flags), 0)
    steps = play(env, np.zeros((count, 2, env.action_size), "float32"))
    env.close()
    return jax.tree.map(lambda array: array[:, 0], steps)


@pytest.mark.parametrize(("task", "backend"), [("Costly", "gymnasium"), ("JaxCostly", "jax")])
@pytest.mark.parametrize(
    ("repeat", "expected"), [(1, [0, 2, 3, 0, 0, 0, 0, 2]), (3, [5, 0, 0, 5, 0, 0, 5, 0])]
)
def test_it_is_zero_where_a_step_lacks_it_and_sums_over_repeats(
    task, backend, repeat, expected, monkeypatch
):
    monkeypatch.setattr(ppo, "INFO_KEYS", ("cost", "absent"))
    task = dict(env_id=f"rich_envs:{task}", env_backend=backend, log_info=("cost",))
    steps = steps_of(8, action_repeat=repeat, **task)
    assert steps.info["cost"].tolist() == expected
    assert not steps.info["absent"].any()


def test_on_envpool_the_parts_of_a_reward_add_up(monkeypatch):
    monkeypatch.setattr(ppo, "INFO_KEYS", ("reward_run", "reward_ctrl"))
    task = dict(env_id="HalfCheetah-v4", env_kwargs={"max_episode_steps": 3})
    steps = steps_of(6, env_backend="envpool", **task)
    assert steps.reward.any() and not steps.valid.all()
    np.testing.assert_allclose(sum(steps.info.values()), steps.reward, atol=1e-6)
