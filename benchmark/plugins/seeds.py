"""Train several seeds with one program: the file's own `iterate`, mapped over an axis of seeds.

    python -m jitrl.plugins.seeds SCRIPT SEEDS_IN_PROCESS ARGUMENTS_AS_JSON...

Each seed has a `Run` of the file's, which checks, logs, evaluates and saves as it would alone.
"""

from __future__ import annotations

import contextlib
import json
import math
import operator
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..errors import RunError, UsageError, exit_status_of, require
from ..script.module import as_our_errors, import_script
from .flags import Flags
from .iteration import Program, join_replay, padded_plan, plan_call, split_replay, unpack_summaries


def is_typed_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key)


def stack(place: NamedSharding, *arrays: Any) -> jax.Array:
    """Stack by way of the host, so that no device ever holds more than its share."""
    if is_typed_key(arrays[0]):
        words = stack(place, *map(jax.random.key_data, arrays))
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(arrays[0]))
    return jax.device_put(np.stack(arrays), place)


@partial(jax.jit, donate_argnums=0)
def put_slot(stacked: Any, replay: Any, slot: int) -> Any:
    return jax.tree.map(lambda whole, part: whole.at[slot].set(part), stacked, replay)


class StackedProgram:
    """Holds the learners and states of many seeds. Each device takes an equal share of them."""

    def __init__(self, algorithm: ModuleType, env: Any, count: int) -> None:
        self.algorithm = algorithm
        self.env = env
        self.devices = jax.devices()[:count]
        self.share = math.ceil(count / len(self.devices))
        self.size = self.share * len(self.devices)  # with spare copies
        self.mesh = Mesh(np.array(self.devices), "seeds")
        self.place = NamedSharding(self.mesh, PartitionSpec("seeds"))
        learner = jax.eval_shape(partial(algorithm.init_training, env.flags, env), 0)
        if env.flags.dataset:
            add_dataset = partial(algorithm.add_dataset, env.flags, env)
            learner = jax.eval_shape(add_dataset, learner, algorithm.seams().logged_rollout)
        self.replay_shapes = split_replay(learner)[1]
        self.require_room()
        self.replays = [self.empty_replays(device) for device in self.devices]

    def require_room(self) -> None:
        """Check for a device's buffers, and one more that is being loaded. Cores share memory."""
        if self.replay_shapes is None or not hasattr(self.algorithm, "free_memory"):
            return
        shapes = jax.tree.leaves(self.replay_shapes)
        count = 1 + (self.size if jax.default_backend() == "cpu" else self.share)
        size = count * sum(each.size * each.dtype.itemsize for each in shapes)
        free = self.algorithm.free_memory(1)
        require(
            size < 0.8 * free,
            f"{count} replay buffers take {size / 1e9:,.1f} GB, and the device has "
            f"{free / 1e9:.1f} GB free. Lower --seeds-per-process or --buffer-size.",
        )

    def empty_replays(self, device: Any) -> Any:
        def zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
            return jnp.zeros((self.share, *like.shape), like.dtype, device=device)

        return jax.tree.map(zeros, self.replay_shapes)

    def take_replay(self, index: int, learner: Any) -> Any:
        """Move a seed's buffer to its place on its device, and return the rest of its learner."""
        learner, replay = split_replay(learner)
        if replay is not None:
            device, slot = divmod(index, self.share)
            replay = jax.device_put(replay, self.devices[device])
            stacked = put_slot(self.replays[device], replay, slot)
            self.replays[device] = jax.block_until_ready(stacked)
        return learner

    def join_devices(self, *shares: jax.Array) -> jax.Array:
        shape = (self.size, *shares[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, self.place, shares)

    def compile(self, learners: list, states: list) -> None:
        algorithm = self.algorithm
        by_seed = self.place.spec
        self.learner = self.stack_all(learners)
        self.replay = jax.tree.map(self.join_devices, *self.replays)
        self.replays = []
        self.state = self.stack_all(states)
        advance = jax.shard_map(
            jax.vmap(Program(algorithm, self.env).advance, in_axes=(0, 0, 0, 0, None)),
            mesh=self.mesh,
            in_specs=(by_seed, by_seed, by_seed, by_seed, PartitionSpec()),
            out_specs=by_seed,
            check_vma=False,
        )
        # Left to itself, XLA would hand an empty array back in a layout that it then refuses.
        jitted = algorithm.jit_update(advance, self.env, donate_argnums=1, out_shardings=self.place)
        plans = self.stack_all([padded_plan([])] * self.size)
        self.compiled = jitted.lower(self.learner, self.replay, self.state, plans, 0).compile()

    def stack_all(self, trees: list) -> Any:
        return jax.tree.map(partial(stack, self.place), *(trees * self.size)[: self.size])

    def advance(self, plans: dict[int, list[float]], count: int) -> Any:
        """Run `count` iterations, and fetch the learners, observations and summaries."""
        stacked = self.stack_all([padded_plan(plans.get(index, [])) for index in range(self.size)])
        self.learner, self.replay, self.state, *outputs = self.compiled(
            self.learner, self.replay, self.state, stacked, count
        )
        return jax.device_get((self.learner, *outputs))

    def replay_of(self, index: int) -> Any:
        """Copy a seed's buffer on the device that holds it."""
        device, slot = divmod(index, self.share)

        def own_part(stacked: jax.Array) -> jax.Array:
            shards = {shard.device: shard.data for shard in stacked.addressable_shards}
            return shards[self.devices[device]][slot]

        return jax.tree.map(own_part, self.replay)


class SeedGroup:
    """The runs that share a program. One that fails leaves the group, and the others go on."""

    def __init__(self, algorithm: ModuleType) -> None:
        self.algorithm = algorithm
        self.runs: list[Any] = []
        self.learners: list[Any] = []  # each run's newest, without its replay buffer
        self.training: list[int] = []  # the indices of the runs that still train
        self.failed: set[Any] = set()

    @contextlib.contextmanager
    def guarding(self, run: Any) -> Iterator[None]:
        """Close a run with its error, if it has one."""
        errors = (UsageError, RunError, OSError, self.algorithm.UsageError, self.algorithm.RunError)
        try:
            with contextlib.ExitStack() as unless_sound:
                unless_sound.push(run)
                yield
                unless_sound.pop_all()
        except errors as error:
            self.failed.add(run)
            print(f"failed: {run.name}: {error}", file=sys.stderr)

    def for_each_run(self, work: Callable[[int, Any], object]) -> None:
        for index in list(self.training):
            with self.guarding(self.runs[index]):
                work(index, self.runs[index])
        self.training = [index for index in self.training if self.runs[index] not in self.failed]

    def open(self, runs: list[Any], env: Any) -> StackedProgram | None:
        program = StackedProgram(self.algorithm, env, len(runs))
        states = []
        for run in runs:
            with self.guarding(run):
                learner = program.take_replay(len(self.runs), run.load_or_init_learner(env))
                if not run.is_finished():
                    run.announce()
                    if self.runs:  # Each would otherwise compile its own.
                        run.probe = self.runs[0].probe
                    states.append(env.reset(self.algorithm.training_seed(run.flags)))
                    self.learners.append(learner)
                    self.runs.append(run)
        if not self.runs:
            return None
        program.compile(self.learners, states)
        self.algorithm.seams().evaluation_envs.prepare(env.flags, self.learners[0].agent)
        self.training = list(range(len(self.runs)))
        self.for_each_run(lambda _, run: run.start())
        return program

    def advance(self, program: StackedProgram) -> None:
        """Make one call of as many iterations as every run can take, and record them."""
        plans = {index: plan_call(self.runs[index]) for index in self.training}
        count = min(map(len, plans.values()))
        results = program.advance(plans, count)
        end_time = time.monotonic()

        def record(index: int, run: Any) -> None:
            learner, observations, summaries = jax.tree.map(operator.itemgetter(index), results)
            supervisor = self.algorithm.seams().supervisors[run.flags.seed]
            supervisor.before_call(self.learners[index])
            summaries = unpack_summaries(summaries, observations, count)
            run.count(supervisor.after_call(learner, summaries, end_time), end_time)
            self.learners[index] = learner

        self.for_each_run(record)

    def evaluate(self, index: int, run: Any) -> None:
        if not run.is_evaluation_due():
            return
        started = time.monotonic()
        run.evaluate(self.learners[index])
        for other in self.runs:
            if other is not run:
                other.leave_out(time.monotonic() - started)

    def spend_budgets(self, program: StackedProgram) -> None:
        def save(index: int, run: Any) -> None:
            run.save(join_replay(self.learners[index], program.replay_of(index)))

        def save_if_over(index: int, run: Any) -> None:
            """Save at once, since the device goes on with the other seeds."""
            if run.fraction_used() >= 1 or self.algorithm.STOP.requested:
                self.training.remove(index)
                if run.counters.step or not run.flags.time_budget:
                    save(index, run)

        self.for_each_run(save_if_over)
        while self.training:
            self.advance(program)
            self.for_each_run(self.evaluate)
            self.for_each_run(save_if_over)
            if any(self.runs[index].is_checkpoint_due() for index in self.training):
                self.for_each_run(save)

    def train(self, seeds: list[Flags], launch_time: float) -> None:
        algorithm = self.algorithm
        with contextlib.ExitStack() as open_runs:
            runs = [open_runs.enter_context(algorithm.Run(flags, launch_time)) for flags in seeds]
            env = algorithm.seams().make_training_env(seeds[0], algorithm.training_seed(seeds[0]))
            if program := self.open(runs, env):
                self.spend_budgets(program)
            exit_status = 0
            for run, learner in zip(self.runs, self.learners, strict=True):
                if run not in self.failed:
                    signal_status = algorithm.STOP.exit_status
                    with self.guarding(run), run:
                        run.finish(learner)
                    if run.result["status"] == "interrupted":
                        exit_status = algorithm.STOP.exit_status or signal_status or exit_status
            algorithm.STOP.exit_status = exit_status


def main(script: str, seeds_in_process: str, *commands: str) -> int:
    algorithm = import_script(Path(script))
    algorithm.use_compilation_cache()
    plugins = algorithm.seams()
    plugins.seeds_in_process = int(seeds_in_process)
    jax.config.update("jax_num_cpu_devices", min(algorithm.count_cores(), len(commands)))
    group = SeedGroup(algorithm)
    seeds = []
    with as_our_errors(algorithm), algorithm.STOP.listening(), plugins.running():
        for arguments in map(json.loads, commands):
            try:
                seeds.append(plugins.resolve_flags(arguments))
            except (UsageError, algorithm.UsageError) as error:  # as for one damaged folder
                print(f"failed: {error}", file=sys.stderr)
        if not seeds:
            return 2
        group.train(seeds, algorithm.LAUNCH_TIME)
    return algorithm.STOP.exit_status or int(bool(group.failed) or len(seeds) < len(commands))


if __name__ == "__main__":
    sys.exit(exit_status_of(lambda: main(*sys.argv[1:])))
