"""The plug-ins as a file sees them: the methods of its class `Seams`, with all that jitrl adds."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np

from ..errors import RunError, UsageError, require, warn_on_error
from ..files import (
    Record,
    read_json,
    unique_stamp,
)
from ..literals import from_stored, tag_array
from ..script.sections import require_unedited
from ..secrets import shareable
from .backends import SOURCES, open_source
from .datasets import as_rollout, read_dataset
from .devices import Layout, count_devices, require_support
from .diagnosis import find_task_fault
from .env_errors import closing_on_error
from .environment import Environment
from .envpool_envs import EnvpoolSource
from .evaluation import EvaluationEnvs
from .flags import Flags, PluginFlags
from .goals import require_relabelling
from .history import complete_config
from .identity import import_name
from .iteration import (
    Program,
    ShardedProgram,
    join_replay,
    padded_plan,
    plan_call,
    split_replay,
    unpack_summaries,
)
from .older_runs import upgrade_arrays, upgrade_settings
from .pettingzoo_envs import PettingZooSource, TeamEnvironment
from .processes import exiting_at_second_signal, leaving_no_workers
from .resolving import resolve_flags
from .spaces import SpaceMap, space_map_of
from .stored_spaces import read_spaces, require_same_masks, require_same_meaning, write_spaces
from .supervision import RowCallback, Supervisor

REPLACED_METHODS = {
    f"EnvPool.{name}" for name in ("encode", "decode", "reset", "step_once", "step")
}
LOCAL_SETTINGS = ("run_dir", "resume", "watch", "init_from", "dataset")  # paths on this machine


def info_keys_of(algorithm: ModuleType) -> tuple[str, ...]:
    keys = getattr(algorithm, "INFO_KEYS", ())
    return (keys,) if isinstance(keys, str) else tuple(keys)  # ("cost") lacks only its comma.


def require_playable(algorithm: ModuleType, env: Environment) -> None:
    name = env.flags.env_id
    can_take_turns = env.players == 1 or hasattr(algorithm, "Games")
    require(can_take_turns, f"{name} has turns. Use ppo_selfplay.py, or the task's parallel_env.")
    algorithm.require_players(name, env.players)
    if env.mask_source:
        need = f"{name} has an action mask, in {env.mask_source}"
        require_support(algorithm, "masks", need, "Use ppo.py, or give --no-action-masks.")
    if env.continuous_size and env.action_choices is not None:
        need = f"{name} has an action with both continuous and discrete parts"
        require_support(algorithm, "mixed_actions", need, "Use ppo.py.")
    if env.has_cameras:
        need = f"{name} has an image inside its observation"
        remedy = "Use ppo.py, or --env-wrappers to keep only the image."
        require_support(algorithm, "cameras", need, remedy)


class Plugins:
    """Serves one algorithm file, which it is handed as a module."""

    def __init__(self, algorithm: ModuleType) -> None:
        self.algorithm = algorithm
        bases = (PluginFlags, algorithm.Flags)
        constants = {"info_keys": property(lambda _: info_keys_of(algorithm))}
        self.Flags = dataclasses.make_dataclass(
            "Flags", [], bases=bases, namespace=constants, frozen=True
        )
        self.callback: RowCallback | None = None  # of jitrl.train
        self.seeds_in_process = 0  # while plugins.seeds trains several
        self.forget_runs()

    def forget_runs(self) -> None:
        self.supervisors: dict[int, Supervisor] = {}  # by seed
        self.evaluation_envs = EvaluationEnvs(self.algorithm)
        self.counted_keys: dict[tuple[str, str], set[str]] = {}  # by id and backend
        self.layout: Layout | None = None
        self.logged_rollout: Any = None  # of --dataset
        self.shared_init: Callable | None = None  # of seeds that share a program
        self.home = Path.cwd()  # An environment may change the working folder.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surround a command: end its workers, and raise the plug-ins' errors as the file's own."""
        algorithm = self.algorithm
        algorithm.STOP.exits_on_repeat = False  # A thread does that, even if a simulator hangs.
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called")  # It becomes ffmpeg at once.
        self.forget_runs()
        try:
            with exiting_at_second_signal(), leaving_no_workers():
                yield
        except UsageError as error:
            raise algorithm.UsageError(str(error)) from error
        except RunError as error:
            raise algorithm.RunError(str(error)) from error
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            if isinstance(error, MemoryError) or re.search("EXHAUSTED|of memory", str(error)):
                raise algorithm.UsageError(f"The run does not fit into memory: {error}") from error
            raise algorithm.RunError(str(error)) from error
        finally:
            self.supervisors.clear()

    # ---- Settings and stored runs ----

    def resolve_flags(self, arguments: Sequence[str]) -> Flags:
        return resolve_flags(self.algorithm, arguments)

    def read_settings(self, folder: Path, config: Record) -> Record:
        settings = upgrade_settings(config)
        known = {*vars(self.Flags()), *config.get("own_settings", [])}
        unknown = sorted(settings.keys() - known)
        require(not unknown, f"{folder} has the settings {unknown}. {self.algorithm.OTHER_FILE}.")
        return settings

    def trained_spaces(self, folder: Path, env: Any) -> SpaceMap | None:
        """Find the spaces that a run learned on. A file that ran alone wrote only their names."""
        flags = self.algorithm.read_flags(folder, any_algorithm=True)
        if stored := read_spaces(self.algorithm, folder, flags):
            return stored
        config = read_json(folder / "config.json")
        is_same = config.get("spaces") == f"{env.observation_space} {env.action_space}"
        if is_same or config.get("needs_jitrl", True) or flags.env_backend != "envpool":
            return None
        one_instance = dataclasses.replace(flags, num_envs=1)
        with contextlib.closing(self.algorithm.make_env(one_instance, 0)) as trained:
            return space_map_of(trained)

    def on_load(self, folder: Path, arrays: Record, counters: Any, env: Any) -> Record:
        flags = env.flags
        if trained := self.trained_spaces(folder, env):
            require_same_meaning(trained, space_map_of(env), str(folder))
            if flags.watch or flags.resume:
                require_same_masks(trained, space_map_of(env), str(folder))
        is_resumed = flags.resume and folder.resolve() == (self.home / flags.resume).resolve()
        if is_resumed and counters.env_state is not None:
            with env.wrap_errors("while its state was restored"):
                env.source.load_state(from_stored(counters.env_state))
        return upgrade_arrays(arrays)

    def shareable(self, flags: Flags) -> Record:
        settings = vars(flags)
        return shareable({name: settings[name] for name in settings if name not in LOCAL_SETTINGS})

    # ---- Environments ----

    def make_source(self, flags: Flags, seed: int) -> Any:
        """Open any backend. A plain envpool task gets the file's own EnvPool, as when alone."""
        source = open_source(self.algorithm, flags, seed)
        if not isinstance(source, EnvpoolSource):
            return source
        if source.pool.players > 1:
            return self.algorithm.Games(source.pool)
        if source.is_plain():
            return source.pool
        require_unedited(self.algorithm.SCRIPT, REPLACED_METHODS, "the plug-in for this task")
        return source

    def wrap_env(self, source: Any) -> Any:
        if not isinstance(source, tuple(SOURCES.values())):  # It is the file's own.
            return source
        kind: Any = TeamEnvironment if isinstance(source, PettingZooSource) else Environment
        env = kind(self.algorithm, source)
        # What one task reports says nothing of another, which may have no successes.
        task = (env.flags.env_id, env.flags.env_backend)
        env.counted_keys = self.counted_keys.setdefault(task, set())
        with closing_on_error(env):
            require_playable(self.algorithm, env)
        return env

    def make_training_env(self, flags: Flags, seed: int) -> Any:
        """Open the environments, and find now what would go wrong late in the run."""
        env = self.algorithm.make_env(flags, seed)
        with closing_on_error(env):
            is_for_one = not (flags.dataset and getattr(env, "team", None))
            require(is_for_one, "--dataset is for a task with one agent.")
            dataset = read_dataset(flags.dataset, space_map_of(env)) if flags.dataset else None
            if isinstance(env, Environment) and not (flags.resume or flags.init_from):
                with env.wrap_errors("at its first step"):
                    env.source.try_out(seed)
            if isinstance(env, Environment) and getattr(flags, "relabels_goals", False):
                require_relabelling(env)
            self.evaluation_envs.try_out(flags, env)
        if dataset:  # Only now is it known what is subtracted from observations.
            self.logged_rollout = as_rollout(self.algorithm, space_map_of(env), dataset)
        count = 1 if self.seeds_in_process else count_devices(self.algorithm, flags)
        self.layout = Layout(self.algorithm, env, jax.devices()[:count]) if count > 1 else None
        return env

    def make_evaluation_env(self, flags: Flags, run: Any = None) -> Any:
        if not flags.capture_video:
            return self.evaluation_envs.open(flags)
        kind = flags.video_format
        if run is None:
            video = self.home / flags.watch / "videos" / f"watch_{unique_stamp()}.{kind}"
            self.algorithm.log(f"Writing a video to {video}")
            return self.evaluation_envs.open(flags, video)
        video = run.folder.resolve() / "videos" / f"step_{run.counters.step}.{kind}"

        def upload() -> None:
            if run.logger.wandb:
                with warn_on_error("W&B"):
                    clip = import_name("wandb").Video(str(video), format=kind)
                    run.logger.wandb.log({"step": run.counters.step, "eval/video": clip})

        return self.evaluation_envs.open(flags, video, upload)

    # ---- Iterations ----

    def compile_init(self, flags: Flags, env: Any) -> Callable:
        algorithm = self.algorithm
        flags = env.flags  # With several agents, they count more environments than the run's.
        layout = self.layout
        options = {}
        if layout and "replay" in layout.learner_axes._fields:  # No device holds the whole buffer.
            options["out_shardings"] = layout.shardings(layout.learner_axes)
        init = self.shared_init or algorithm.compile_init(flags, env, **options)
        if self.seeds_in_process:
            self.shared_init = init
        if not flags.dataset:
            return init
        add_dataset = algorithm.jit(partial(algorithm.add_dataset, flags, env), donate_argnums=0)
        return lambda *inputs: add_dataset(init(*inputs), self.logged_rollout)

    def compile_iteration(self, flags: Flags, env: Any, learner: Any, state: Any) -> Callable:
        source = SOURCES[flags.env_backend]
        is_on_device = self.layout or jax.default_backend() != "cpu"
        if source.is_pure and is_on_device and not self.algorithm.is_debugging():
            return self.compile_on_device(flags, env, learner, state)
        iteration = self.algorithm.compile_iteration(env.flags, env, learner, state)
        self.evaluation_envs.prepare(flags, learner.agent)
        if source.steps_in_python:
            iteration = partial(env.source.call, iteration)

        def supervised(learner: Any, state: Any, progress: Any) -> tuple:
            """On a JAX task, queue several iterations before waiting for the first."""
            supervisor = self.supervisors[flags.seed]
            before = jax.tree.map(np.array, split_replay(learner)[0])  # The call overwrites it.
            supervisor.before_call(before)
            summaries = []
            for each in self.plan(supervisor.run, progress) if source.is_pure else [progress]:
                learner, state, summary = iteration(learner, state, np.float32(each))
                summaries.append(summary)
            summaries = jax.device_get(summaries)
            if source.steps_in_python and self.algorithm.STOP.requested:  # Steps were skipped.
                no_episode = np.zeros_like(summary.game_over)
                nothing = summaries[-1]._replace(
                    steps=0, game_over=no_episode, metrics={"updated": False}
                )
                return join_replay(before, split_replay(learner)[1]), state, nothing
            return learner, state, supervisor.after_call(learner, summaries)

        return supervised

    def plan(self, run: Any, progress: Any) -> list[float]:
        """List the progress of the next iterations. An edited loop has a schedule of its own."""
        plan = plan_call(run, one_at_a_time=self.callback is not None)
        return plan if np.float32(plan[0]) == progress else [progress]

    def compile_on_device(self, flags: Flags, env: Any, learner: Any, state: Any) -> Callable:
        """Compile several iterations as one call, which spares a GPU from waiting for the host."""
        algorithm = self.algorithm
        program = ShardedProgram(algorithm, self.layout) if self.layout else Program(algorithm, env)
        if self.layout:
            algorithm.log(f"Compiling for {self.layout.count} x {jax.devices()[0].device_kind}.")
        inputs = program.place(*split_replay(learner), state)
        advance = program.jitted(state).lower(*inputs, padded_plan([]), 0).compile()
        self.evaluation_envs.prepare(flags, learner.agent)

        def iterations(learner: Any, state: Any, progress: Any) -> tuple:
            supervisor = self.supervisors[flags.seed]
            plan = self.plan(supervisor.run, progress)
            inputs = program.place(*split_replay(learner), state)
            supervisor.before_call(inputs[0])
            learner, replay, state, *outputs = advance(*inputs, padded_plan(plan), len(plan))
            observations, summaries = jax.device_get(outputs)
            summaries = unpack_summaries(summaries, observations, len(plan))
            learner = join_replay(learner, replay)
            return learner, state, supervisor.after_call(learner, summaries)

        return iterations

    # ---- Hooks ----

    def find_task_fault(self, run: Any, has_improved: bool) -> str | None:
        is_constant = not self.supervisors[run.flags.seed].observation_has_varied
        with warn_on_error("Looking for a fault in the task"):
            return find_task_fault(self.algorithm, run, has_improved, is_constant)
        return None

    def on_open(self, run: Any) -> None:
        devices = self.layout.count if self.layout else 1
        complete_config(self.algorithm, run, devices, self.seeds_in_process)
        write_spaces(run.folder, space_map_of(run.env))
        self.supervisors[run.flags.seed] = Supervisor(run, self.callback)

    def on_row(self, row: Record) -> None:
        if self.callback:  # Only a single run has one.
            (supervisor,) = self.supervisors.values()
            supervisor.on_row(row)

    def on_save(self, run: Any) -> None:
        if isinstance(run.env, Environment) and not run.result["failure"]:
            with run.env.wrap_errors("during a save"):
                state = run.env.source.save_state()
            run.counters.env_state = json.loads(json.dumps(state, default=tag_array))

    def on_close(self, run: Any, error: BaseException | None) -> None:
        self.supervisors[run.flags.seed].on_close(error)
