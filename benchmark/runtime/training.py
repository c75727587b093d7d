"""The loop that spends the budgets, of one run or of many seeds in one program."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from .clock import LONGEST_CALL
from .environment import Environment
from .errors import RunError, UsageError
from .files import default_run_dir
from .flags import Flags
from .opening import open_run, seed_of_environments, try_out
from .process import STOP_REQUEST, say
from .program import CallResult, Program, TrainingCarry
from .progress_line import ProgressLine
from .run import RowCallback, TrainingRun
from .run_folder import RunFolder
from .sharding import make_program


class Dispatcher(Protocol):
    """Holds the carries of some runs on the device, and advances them together."""

    def send(self, shares: np.ndarray, count: int) -> Any:
        """Start `count` iterations, and do not wait for them. shares: (runs, LONGEST_CALL)."""

    def receive(self, sent: Any) -> Sequence[CallResult]:
        """Each run's result of what `send` returned."""

    def replay_of(self, index: int) -> Any:
        """One run's replay buffer, as the newest call leaves it."""


MakeDispatcher = Callable[[Program, list[TrainingCarry], list[Any]], Dispatcher]


class LoneDispatcher:
    """For one run."""

    def __init__(self, program: Program, carries: list[TrainingCarry], replays: list[Any]) -> None:
        self.program = program
        self.source = program.env.source
        self.carry, self.replay = program.place(carries.pop(), replays.pop())
        self.advance = program.compile(self.carry, self.replay)

    def send(self, shares: np.ndarray, count: int) -> CallResult:
        self.carry, self.replay, observations, summaries = self.source.call(
            self.advance, self.carry, self.replay, shares[0], count
        )
        return CallResult(self.carry.learner, observations, summaries)

    def receive(self, sent: CallResult) -> list[CallResult]:
        return [self.program.on_one_device(sent)]

    def replay_of(self, index: int) -> Any:
        return self.replay


class CallInFlight(NamedTuple):
    sent: Any
    iterations: int

    def is_over(self) -> bool:
        return all(array.is_ready() for array in jax.tree.leaves(self.sent))


class TrainingLoop:
    """Each call is sent off before the last one's results are read, so the device never waits."""

    def __init__(
        self, program: Program, runs: list[TrainingRun], make_dispatcher: MakeDispatcher
    ) -> None:
        self.source = program.env.source
        self.runs = runs
        self.training = dict(enumerate(runs))  # those that go on, by their place in the dispatcher
        carries = [program.first_carry(run.learner, run.env_seed) for run in runs]
        replays = [run.fetch_replay() for run in runs]
        for index, run in enumerate(runs):
            run.fetch_replay = partial(self.replay_of, index)

        started = time.monotonic()
        stride = program.stride(carries[0], replays[0])
        self.dispatcher = make_dispatcher(program, carries, replays)
        compile_seconds = time.monotonic() - started
        program.prepare_evaluation(runs[0].learner.agent)
        for run in runs:
            run.clock.begin(stride, compile_seconds)

    def replay_of(self, index: int) -> Any:
        return self.dispatcher.replay_of(index)

    def send_next(self, ahead: int) -> CallInFlight | None:
        """As many iterations as every run can take, if that is any."""
        plans = {index: run.plan(ahead) for index, run in self.training.items()}
        count = min(map(len, plans.values()))
        if not count:
            return None
        shares = np.ones((len(self.runs), LONGEST_CALL), "float32")
        for index, plan in plans.items():
            shares[index, : len(plan)] = plan
        return CallInFlight(self.dispatcher.send(shares, count), count)

    def for_each_run(self, work: Callable[[int, TrainingRun], object]) -> None:
        """A run that fails leaves the loop, and the others go on."""
        for index, run in list(self.training.items()):
            with run.guarded():
                work(index, run)
            if run.error:
                self.training.pop(index, None)

    def receive(self, call: CallInFlight) -> None:
        results = self.dispatcher.receive(call.sent)
        self.for_each_run(lambda index, run: run.take(results[index], call.iterations))

    def stop_if_over(self, index: int, run: TrainingRun) -> None:
        """It is saved at once, since the device may go on with the others."""
        if run.clock.spent() >= 1 or run.is_ended_by_callback or STOP_REQUEST.is_made:
            del self.training[index]
            run.stop_training()

    def attend(self) -> None:
        """The host's work, while no call is under way."""
        self.for_each_run(self.stop_if_over)
        started = time.monotonic()
        if due := [run for run in self.training.values() if run.is_evaluation_due()]:
            self.for_each_run(lambda _, run: run.evaluate() if run in due else None)
            for run in self.training.values():
                run.clock.leave_out(time.monotonic() - started)
        self.for_each_run(lambda _, run: run.call_back())
        self.for_each_run(self.stop_if_over)
        if any(run.clock.is_save_due() for run in self.training.values()):
            self.for_each_run(lambda _, run: run.save())

    def spend_budgets(self) -> None:
        in_flight = None
        with contextlib.closing(ProgressLine()) as line:
            while self.training:
                earlier = in_flight
                in_flight = self.send_next(ahead=earlier.iterations if earlier else 0)
                if in_flight and STOP_REQUEST.is_made and self.source.steps_in_python:
                    in_flight = None  # The source has skipped some of its steps.
                if in_flight and not earlier and in_flight.is_over():
                    # As with envpool on a CPU. Read later, it would be charged the next one's time.
                    earlier, in_flight = in_flight, None
                if earlier:
                    self.receive(earlier)
                    if self.training:
                        line.show(next(iter(self.training.values())))
                if not in_flight:
                    self.attend()


def train_and_score(
    program: Program, runs: list[TrainingRun], make_dispatcher: MakeDispatcher
) -> None:
    if unspent := [run for run in runs if run.clock.spent() < 1]:
        TrainingLoop(program, unspent, make_dispatcher).spend_budgets()
    for run in runs:
        if not run.error:
            with run.guarded():
                run.finish()
    if runs and all(run.status == "finished" for run in runs):
        STOP_REQUEST.withdraw()  # A signal that came this late has stopped nothing.


def train_seeds(
    seeds: Sequence[Flags],
    launch_time: float,
    home: str,
    make_dispatcher: MakeDispatcher = LoneDispatcher,
    sharing: int = 1,
    callback: RowCallback | None = None,
) -> None:
    """Train runs that differ only in their seeds and folders. One that fails does so alone.

    `sharing` is how many seeds the record says have shared this process.
    """
    folders = []
    for flags in seeds:
        default = default_run_dir(flags.env_id, flags.exp_name, flags.seed)
        folders.append(RunFolder(flags.resume or flags.run_dir or default, home))
    failures: dict[RunFolder, Exception] = {}
    runs = []
    with contextlib.ExitStack() as stack:
        env = Environment(seeds[0], seed_of_environments(seeds[0], folders[0]))
        stack.callback(env.close)
        try_out(seeds[0], env)
        if STOP_REQUEST.is_made:
            return
        program = make_program(seeds[0], env, may_split=make_dispatcher is LoneDispatcher)
        for flags, folder in zip(seeds, folders, strict=True):
            stack.callback(folder.close)
            try:
                if run := open_run(program, flags, folder, launch_time, sharing):
                    stack.callback(run.close)
                    run.callback = callback
                    runs.append(run)
            except (UsageError, RunError, OSError) as error:
                failures[folder] = error
        train_and_score(program, runs, make_dispatcher)

    failures |= {run.folder: run.error for run in runs if run.error}
    if failures and len(seeds) == 1:
        raise failures[folders[0]]
    for folder, failure in failures.items():
        say(f"failed: {folder.name}: {failure}", sys.stderr)
    if failures:
        raise RunError(f"{len(failures)} of {len(seeds)} seeds did not finish.")


def train_run(
    flags: Flags, launch_time: float, home: str, callback: RowCallback | None = None
) -> None:
    train_seeds([flags], launch_time, home, callback=callback)
