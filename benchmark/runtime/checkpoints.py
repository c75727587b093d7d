"""A learner as a NumPy archive: writing it, and reading it back as the same policy."""

from __future__ import annotations

import contextlib
import copy
import json
import math
import re
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .acting import exact_policy
from .algorithm import init_agent
from .clock import Progress
from .errors import UsageError, require
from .files import Record, atomic_file
from .flags import Flags
from .process import warn_once
from .run_folder import STEP_DIGITS, RunFolder
from .sources.protocol import tag_array, untag
from .spaces import SpaceMap
from .stored_spaces import require_same_masks, require_same_meaning

ROWS_IN_A_PIECE = 256  # of a replay buffer, as it is read
# The LEGACY of `Moments`: a checkpoint that lacks these of its arrays behaved as with zeros there.
LATER_ARRAYS = re.compile(r"(.*/)?(resolution|rounded_off/(mean|variance|samples))")


class StoredCheckpoint(NamedTuple):
    arrays: dict[str, np.ndarray]  # by path, but for a replay buffer's
    progress: Progress


def arrays_by_path(tree: Record) -> Record:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): array
        for path, array in jax.tree.leaves_with_path(tree)
    }


def write_checkpoint(path: Path, tree: Record, progress: Progress) -> None:
    counters = json.dumps(vars(progress), default=tag_array)
    with atomic_file(path) as file:
        np.savez(file, progress=counters, **arrays_by_path(tree))


def read_checkpoint(path: Path) -> StoredCheckpoint | None:
    """None, with a warning, if it is damaged."""
    try:
        with path.open("rb") as file, np.load(file) as archive:
            if archive.zip.testzip():
                raise ValueError("a checksum differs")
            progress = Progress(**json.loads(str(archive["progress"]), object_hook=untag))
            arrays = {name: archive[name] for name in archive if name.split("/")[0] != "replay"}
    except Exception as error:  # A damaged archive raises errors of many kinds.
        warn_once(f"{path.resolve()} is damaged ({error}).")
        return None
    if "probe/actions" not in arrays:  # The first release had none, and added this at each use.
        arrays |= {name: arrays[name] + 1e-8 for name in arrays if name.endswith("/variance")}
    return StoredCheckpoint(arrays, progress)


def read_newest(folder: RunFolder, paths: list[Path]) -> StoredCheckpoint:
    for path in paths:
        if checkpoint := read_checkpoint(path):
            return checkpoint
    raise UsageError(f"{folder.name} has no older checkpoint. Restore the damaged, or delete it.")


def probe_observations(arrays: Record, env: SpaceMap) -> Any:
    """Some of those that the networks saw last, or None: the first release kept none."""
    names = list(arrays_by_path({"probe": {"observations": env.blank_frame}}))
    if names[0] not in arrays:
        return None
    return jax.tree.unflatten(jax.tree.structure(env.blank_frame), [arrays[name] for name in names])


def require_same_actions(folder: RunFolder, arrays: Record, agent: Any, env: SpaceMap) -> None:
    """A checkpoint's probe has some observations, and what its own file made of them."""
    if "probe/actions" not in arrays:
        return
    stored = arrays["probe/actions"]
    actions = exact_policy(folder.read_flags(), env)(agent, probe_observations(arrays, env))
    # Rounding moves a number a little, and can tip a rare choice that is all but level.
    slack = 2e-4 + 0.005 * abs(stored).max() if env.action_choices is None else 0
    if not np.mean(abs(actions - stored) <= slack) > 0.99:
        raise folder.wrong_file(f"This file acts differently from the run in {folder.name}.")


def restore_arrays(folder: RunFolder, arrays: Record, template: Record, env: SpaceMap) -> Record:
    """The template's tree with the stored arrays, once its agent is seen to act as the run did."""
    if trained_on := folder.read_spaces(folder.read_flags()):
        require_same_meaning(trained_on, env, folder.name)
        if env.flags.watch or env.flags.resume:
            require_same_masks(trained_on, env, folder.name)
    leaves = []
    for name, like in arrays_by_path(template).items():
        if name not in arrays and LATER_ARRAYS.fullmatch(name):
            arrays = arrays | {name: np.zeros(like.shape, like.dtype)}
        if name not in arrays or arrays[name].shape != like.shape:
            raise folder.wrong_file(
                f"{folder.name} does not fit this network on these spaces: it has no {name} of "
                f"shape {like.shape}."
            )
        leaves.append(jax.device_put(arrays[name]))
    restored = jax.tree.unflatten(jax.tree.structure(template), leaves)
    require_same_actions(folder, arrays, restored["agent"], env)
    return restored


def load_agent(folder: Path, flags: Flags, env: SpaceMap) -> tuple[Any, Progress]:
    """The agent of the checkpoint that --checkpoint chooses, and how far its run had come."""
    run = RunFolder(folder)
    paths = run.checkpoints()
    if flags.checkpoint == "best":
        paths = list(filter(Path.exists, [run.checkpoint_path("best")]))
    require(paths, f"{folder} has no {flags.checkpoint} checkpoint yet. Train on with --resume.")
    arrays, progress = read_newest(run, paths)
    template = jax.eval_shape(lambda: init_agent(flags, env, jax.random.PRNGKey(0)))
    return restore_arrays(run, arrays, {"agent": template}, env)["agent"], progress


def recent_observations(folder: Path, env: SpaceMap) -> Any:
    run = RunFolder(folder)
    return probe_observations(read_newest(run, run.checkpoints()).arrays, env)


def put_rows(buffer: Array, rows: Array, start: int) -> Array:
    whole = jax.lax.dynamic_update_slice_in_dim(jnp.atleast_1d(buffer), rows, start, axis=0)
    return whole.reshape(buffer.shape)


def refill_buffer(path: Path, name: str, buffer: Array) -> Array:
    """Piece by piece, so that memory never holds a second copy."""
    put_in_place = jax.jit(put_rows, donate_argnums=0)
    row_shape = buffer.shape[1:]
    piece_bytes = ROWS_IN_A_PIECE * math.prod(row_shape) * buffer.itemsize
    start = 0
    with np.load(path) as archive, archive.zip.open(f"{name}.npy") as file:
        np.lib.format.read_magic(file)
        np.lib.format.read_array_header_1_0(file)
        while piece := file.read(piece_bytes):
            rows = np.frombuffer(piece, buffer.dtype).reshape(-1, *row_shape)
            buffer = put_in_place(buffer, rows, start).block_until_ready()
            start += len(rows)
    return buffer


def restore_replay(folder: RunFolder, empty: Any, step: int) -> Any:
    """A run can go on without its buffer, and so is not stopped by the loss of it."""
    path = folder.checkpoint_path("replay")
    stored = read_checkpoint(path) if path.exists() else None
    if not stored:
        warn_once("replay.npz is missing or damaged, so the replay buffer starts empty.")
        return empty
    if stored.progress.step != step:
        warn_once(f"replay.npz is from step {stored.progress.step}, the checkpoint from {step}.")
    buffers = arrays_by_path({"replay": empty})
    leaves = [refill_buffer(path, name, buffer) for name, buffer in buffers.items()]
    return jax.tree.unflatten(jax.tree.structure(empty), leaves)


def without_unfilled_rows(rows: np.ndarray) -> np.ndarray:
    if not rows.ndim:
        return rows
    filled = np.flatnonzero(rows.any(axis=tuple(range(1, rows.ndim))))
    return rows[: filled.max(initial=0) + 1]


class Checkpointer:
    """Writes a run's checkpoints on a thread of its own, while training goes on."""

    def __init__(self, folder: RunFolder, keep: int) -> None:
        self.folder = folder
        self.keep = keep
        self.writer = ThreadPoolExecutor(1)
        self.writing: Future[None] | None = None

    def write(self, tree: Record, replay: Any, progress: Progress) -> None:
        if replay is not None:
            filled = jax.tree.map(without_unfilled_rows, replay)
            write_checkpoint(self.folder.checkpoint_path("replay"), {"replay": filled}, progress)
        path = self.folder.checkpoint_path(f"step_{progress.step:0{STEP_DIGITS}d}")
        write_checkpoint(path, tree, progress)
        for old in self.folder.checkpoints()[self.keep :]:
            old.unlink()

    def save(self, tree: Record, replay: Any, progress: Progress) -> None:
        self.wait()
        on_host = jax.device_get(replay)
        self.writing = self.writer.submit(self.write, tree, on_host, copy.deepcopy(progress))
        if replay is not None and jax.default_backend() == "cpu":  # There it was not copied.
            self.wait()

    def save_if_best(self, tree: Record, progress: Progress, score: float) -> None:
        path = self.folder.checkpoint_path("best")
        best = read_checkpoint(path) if path.exists() else None
        record = best.progress.eval_return if best else None
        if record is None or score > record:
            scored = copy.copy(progress)
            scored.eval_return = score
            write_checkpoint(path, tree, scored)

    def wait(self) -> None:
        """Until the last checkpoint is written. This raises whatever stopped that."""
        writing, self.writing = self.writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # The run has failed already, or has waited.
            self.wait()
        self.writer.shutdown()
