"""MetaDrive's ScenarioEnv as a Gymnasium vector environment: `jitrl.envs.driving:Driving-v0`.

Its arguments are ScenarioEnv's own settings. Worker i of n plays every n-th scenario of its level.
"""

import logging
import pickle
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from ..errors import UsageError, require
from .metadrive_import import ScenarioEnv, datasets
from .scenarios import generate, scenario_cache

Config = dict[str, Any]

DEFAULTS: Config = dict(
    data_directory=None,  # the generated scenarios
    start_scenario_index=0,
    num_scenarios=32,
    curriculum_level=1,  # the number of levels
    target_success_rate=0.8,
    reactive_traffic=False,
    no_static_vehicles=True,
    no_light=True,
    horizon=600,
    log_level=logging.ERROR,
)
INFO_KEYS = (
    *("route_completion", "curriculum_level", "scenario_index"),
    *("cost", "crash", "out_of_road"),
)


def check_counts(config: Config, workers: int) -> None:
    for key, least in [("start_scenario_index", 0), ("num_scenarios", 1), ("curriculum_level", 1)]:
        whole = type(config[key]) is int and config[key] >= least
        require(whole, f"{key} must be a whole number from {least}, not {config[key]!r}.")
    scenarios, levels = config["num_scenarios"], config["curriculum_level"]
    require(
        scenarios % levels == 0,
        f"{scenarios} scenarios do not divide into {levels} levels. "
        "Change num_scenarios or curriculum_level.",
    )
    in_a_level = scenarios // levels
    fitting = [count for count in range(1, in_a_level + 1) if in_a_level % count == 0]
    require(
        workers in fitting,
        f"The {in_a_level} scenarios of a level do not divide among {workers} workers. "
        f"Set --num-envs and --eval-num-envs to one of {fitting}.",
    )


def scenarios_needed(config: Config) -> int:
    return config["start_scenario_index"] + config["num_scenarios"]


def find_data(config: Config) -> Path:
    needed, given = scenarios_needed(config), config["data_directory"]
    folder = scenario_cache() if given is None else Path(given).expanduser()
    remedy = f"Run `jitrl scenarios --count {needed}`, or name a data set as data_directory."
    if given is not None:
        remedy = "data_directory must hold a ScenarioNet data set that is large enough."
    require(folder.is_dir(), f"The data folder {folder} does not exist. {remedy}")
    require((folder / "dataset_summary.pkl").exists(), f"{folder} holds no scenarios. {remedy}")
    try:
        count = len(datasets.read_dataset_summary(folder)[1])
    except (AssertionError, EOFError, pickle.UnpicklingError) as error:
        raise UsageError(f"The data set in {folder} is damaged ({error}). {remedy}") from error
    require(count >= needed, f"{folder} holds {count} scenarios, of {needed} needed. {remedy}")
    return folder.resolve()


def prepare(settings: dict[str, Any]) -> None:
    """For a suite: check a run's settings, and generate its scenarios unless it names its own."""
    training = DEFAULTS | settings["env_kwargs"]
    evaluation = training | settings["eval_env_kwargs"]
    check_counts(training, settings["num_envs"])
    check_counts(evaluation, min(settings["eval_num_envs"], settings["eval_episodes"]) or 1)
    for config in sorted([training, evaluation], key=scenarios_needed, reverse=True):
        if config["data_directory"] is None:
            generate(scenario_cache(), scenarios_needed(config))
        find_data(config)


class Worker(gymnasium.Env):
    """One ScenarioEnv. A process can run only one, from its first reset on."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, config: Config, render_mode: str | None) -> None:
        self.simulator, self.render_mode, self.level = ScenarioEnv(config), render_mode, 0
        self.observation_space = self.simulator.observation_space
        self.action_space = self.simulator.action_space
        self.started = False

    def reset(self, *, seed: int | None = None, options: Config | None = None) -> Any:
        """The seed is not passed on: to ScenarioEnv, it would be the number of a scenario."""
        observation, _ = self.simulator.reset()
        engine, self.started = self.simulator.engine, True
        if engine.current_level < self.level:  # after a resume
            for _ in range(engine.current_level, self.level):
                engine.curriculum_manager._level_up()
            observation, _ = self.simulator.reset()
        self.level = engine.current_level
        return observation, {}

    def step(self, action: np.ndarray) -> Any:
        observation, reward, terminated, truncated, info = self.simulator.step(action)
        numbers = {}
        if terminated or truncated:
            numbers = {key: float(info[key]) for key in INFO_KEYS}
            numbers["is_success"] = float(info["arrive_dest"])
        return observation, float(reward), bool(terminated), bool(truncated), numbers

    def render(self) -> Any:
        sizes = dict(screen_size=(512, 512), film_size=(3000, 3000), scaling=4)
        return self.simulator.render(mode="topdown", window=False, **sizes)

    def close(self) -> None:
        if self.started:
            self.simulator.close()


class Driving(gymnasium.vector.AsyncVectorEnv):
    def __init__(self, num_envs: int, render_mode: str | None = None, **settings: Any) -> None:
        config = DEFAULTS | settings
        check_counts(config, num_envs)
        config |= dict(data_directory=str(find_data(config)), sequential_seed=True)
        shares = [dict(worker_index=index, num_workers=num_envs) for index in range(num_envs)]
        super().__init__(
            [partial(Worker, config | s, render_mode) for s in shares], context="spawn"
        )

    def state_dict(self) -> dict[str, list[int]]:
        return {"levels": list(self.get_attr("level"))}

    def load_state_dict(self, state: dict[str, list[int]]) -> None:
        self.set_attr("level", state["levels"])


gymnasium.register("Driving-v0", vector_entry_point=f"{__name__}:Driving")
