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
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..errors import RunError, UsageError, exit_status_of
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


class StackedProgram:
    """Holds the learners and states of many seeds. Each device takes an equal share of them."""

    def __init__(self, algorithm: ModuleType, env: Any, learners: list, states: list) -> None:
        devices = jax.devices()[: len(learners)]
        self.size = len(devices) * math.ceil(len(learners) / len(devices))  # with spare copies
        mesh = Mesh(np.array(devices), "seeds")
        by_seed = PartitionSpec("seeds")
        self.place = NamedSharding(mesh, by_seed)
        self.learner, self.replay = split_replay(self.stack_all(learners))
        self.state = self.stack_all(states)
        advance = jax.shard_map(
            jax.vmap(Program(algorithm, env).advance, in_axes=(0, 0, 0, 0, None)),
            mesh=mesh,
            in_specs=(by_seed, by_seed, by_seed, by_seed, PartitionSpec()),
            out_specs=by_seed,
            check_vma=False,
        )
        # Left to itself, XLA would hand an empty array back in a layout that it then refuses.
        jitted = algorithm.jit(advance, donate_argnums=1, out_shardings=self.place)
        plans = self.stack_all([padded_plan([])] * self.size)
        self.compiled = jitted.lower(self.learner, self.replay, self.state, plans, 0).compile()

    def stack_all(self, trees: list) -> Any:
        return jax.tree.map(partial(stack, self.place), *(trees * 2)[: self.size])

    def advance(self, plans: dict[int, list[float]], count: int) -> Any:
        """Run `count` iterations, and fetch the learners, observations and summaries."""
        stacked = self.stack_all([padded_plan(plans.get(index, [])) for index in range(self.size)])
        self.learner, self.replay, self.state, *outputs = self.compiled(
            self.learner, self.replay, self.state, stacked, count
        )
        return jax.device_get((self.learner, *outputs))

    def replay_of(self, index: int) -> Any:
        return jax.tree.map(operator.itemgetter(index), self.replay)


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
        states = []
        for run in runs:
            with self.guarding(run):
                learner = run.load_or_init_learner(env)
                if not run.is_finished():
                    run.announce()
                    states.append(env.reset(self.algorithm.training_seed(run.flags)))
                    self.learners.append(learner)
                    self.runs.append(run)
        if not self.runs:
            return None
        program = StackedProgram(self.algorithm, env, self.learners, states)
        self.learners = [split_replay(learner)[0] for learner in self.learners]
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
                if run.update_metrics or run.first_step or not run.flags.time_budget:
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
