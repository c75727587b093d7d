"""The writer and the reader of checkpoints, on their own."""

import os

import jax.numpy as jnp
import numpy as np
import pytest
from jitrl.runtime.checkpoints import Checkpointer, read_checkpoint, read_newest, restore_replay
from jitrl.runtime.clock import Progress
from jitrl.runtime.files import trim_cache
from jitrl.runtime.run_folder import RunFolder, step_of


def saved(steps, replay=None, keep=2):
    folder = RunFolder("run")
    checkpointer = Checkpointer(folder, keep)
    progress = Progress(env_state={"levels": np.arange(2)})
    for progress.step in steps:
        checkpointer.save({"agent": {"weight": np.float32(progress.step)}}, replay, progress)
    checkpointer.close()
    return folder, checkpointer


def test_the_newest_are_kept_and_found_by_their_step():
    folder, _ = saved([0, 9, 10, 200])
    assert [step_of(path) for path in folder.checkpoints()] == [200, 10]
    arrays, progress = read_newest(folder, folder.checkpoints())
    assert arrays["agent/weight"] == progress.step == 200
    assert progress.env_state["levels"].tolist() == [0, 1]


def test_a_changed_byte_or_a_lost_end_is_never_read_as_other_numbers():
    folder, _ = saved([7])
    (path,) = folder.checkpoints()
    whole = path.read_bytes()
    for place in range(0, len(whole), 7):
        for content in (
            whole[:place],
            whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :],
        ):
            path.write_bytes(content)
            found = read_checkpoint(path)
            assert found is None or found.arrays.get("agent/weight", 7) == found.progress.step == 7


def test_the_best_is_replaced_only_by_a_better():
    folder, checkpointer = saved([])
    for step, score in enumerate([-5.0, 3.0, 3.0, 1.0]):
        checkpointer.save_if_best({}, Progress(step), score)
    assert read_checkpoint(folder.checkpoint_path("best")).progress == Progress(1, eval_return=3)


@pytest.mark.parametrize("filled", [1, 256, 700])
def test_a_buffer_comes_back_whole_from_its_filled_rows(filled):
    rows = np.zeros((700, 2, 3), "float32")
    rows[:filled] = np.random.default_rng(0).random((filled, 2, 3))
    rows.view("uint8")[0, 0, 0] = ord("\n")
    folder, _ = saved([5], {"rows": rows, "position": np.int32(filled)})
    assert len(np.load(folder.checkpoint_path("replay"))["replay/rows"]) == filled
    restored = restore_replay(folder, {"rows": jnp.zeros_like(rows), "position": jnp.int32(0)}, 5)
    np.testing.assert_array_equal(restored["rows"], rows)
    assert restored["position"] == filled


def test_a_cache_loses_what_was_used_longest_ago(tmp_path):
    for age, name in enumerate("abcd"):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (1000 - age, 1000))
    trim_cache(tmp_path, 250)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]
