"""--staggered-starts."""

import numpy as np
import pytest
from helpers import play
from jitrl.algos import ppo


@pytest.mark.parametrize("repeat", [1, 2])
@pytest.mark.parametrize(
    "task", ["Pendulum-v1", "BipedalWalker-v3 --env-backend jax"], ids=["envpool", "jax"]
)
def test_staggered_environments_wait_and_then_play_whole_episodes(task, repeat):
    flags = f"--env-id {task} --num-envs 4 --num-minibatches 1 --action-repeat {repeat}"
    flags += f" --train-max-episode-steps {8 * repeat}"
    actions = np.zeros((16, 4, 1 if task == "Pendulum-v1" else 4), "float32")
    together, staggered = (
        play(ppo.make_env(ppo.seams().resolve_flags(f"{flags} {more}".split()), 0), actions)
        for more in ("", "--staggered-starts")
    )
    assert staggered.valid.argmax(axis=0).tolist() == [0, 2, 4, 6]
    assert staggered.game_over.argmax(axis=0).tolist() == [7, 9, 11, 13]
    for env, wait in enumerate([0, 2, 4, 6]):
        assert not staggered.reward[:wait, env].any()
        np.testing.assert_allclose(
            staggered.report["return"][wait + 7, env], together.report["return"][7, env], rtol=1e-4
        )
