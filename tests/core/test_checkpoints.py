"""The writer and the reader of checkpoints, on their own."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import checkpoints, metrics, train
from jitrl.algos import ppo


def test_checkpoints_are_listed_by_their_step():
    for step in [0, 9, 200, 10]:
        path = Path(f"run/checkpoints/step_{step:015d}.npz")
        ppo.write_checkpoint(path, {"agent": {"weight": np.float32(step)}}, ppo.Counters(step))
    paths = ppo.list_checkpoints(Path("run"))
    assert [ppo.step_of(path) for path in paths] == [200, 10, 9, 0]
    assert ppo.read_checkpoint(paths[0]) == ({"agent/weight": 200}, ppo.Counters(200))


def test_a_changed_byte_or_a_lost_end_is_never_read_as_other_numbers():
    path = Path("step.npz")
    ppo.write_checkpoint(path, {"agent": {"weight": np.float32(7)}}, ppo.Counters(7))
    whole = path.read_bytes()
    for place in range(0, len(whole), 7):
        flipped = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        for content in (whole[:place], flipped):
            path.write_bytes(content)
            found = ppo.read_checkpoint(path)
            assert found is None or found[0].get("agent/weight", 7) == found[1].step == 7


def test_the_best_is_replaced_only_by_a_better(monkeypatch):
    scores = iter([-5.0, 0.0, 0.0, -1.0])
    monkeypatch.setattr(ppo, "evaluate", lambda *_: ([s := next(scores)], {"eval/return": s}))
    task = "--env-id tiny_envs:JaxCounter --env-backend jax"
    folder = train("ppo", f"{task} --total-timesteps 64 --eval-every-steps 16")
    _, best = ppo.read_checkpoint(folder / "checkpoints/best.npz")
    assert (best.step, best.eval_return) == (32, 0)
    assert len(metrics(folder)) == 4 and len(checkpoints(folder)) == 1


@pytest.mark.parametrize("filled", [1, 256, 700])
def test_a_buffer_comes_back_whole_from_its_filled_rows(filled):
    rows = np.zeros((700, 2, 3), "float32")
    rows[:filled] = np.random.default_rng(0).random((filled, 2, 3))
    rows.view("uint8")[0, 0, 0] = ord("\n")
    replay = {"rows": rows, "position": np.int32(filled), "no vector": np.zeros((700, 2, 0), "f")}
    path = Path("checkpoints/replay.npz")
    ppo.write_replay(path, replay, ppo.Counters())
    assert len(np.load(path)["replay/rows"]) == filled
    restored = ppo.load_replay(Path(), jax.tree.map(jnp.zeros_like, replay), step=0)
    np.testing.assert_equal(jax.device_get(restored), replay)
