"""Find runs, read each, and count it once."""

import collections
import dataclasses
import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..errors import require, warn
from ..files import FORMAT
from ..plugins.flags import PluginFlags
from ..run_folder import Record, Settings, differences, read_json, read_metrics, record_path
from ..script.sections import unfaithful_tasks
from .tables import plain_text
from .traits import Traits, public_name, traits_of

STEP, TIME, VALUE = range(3)  # the columns of a series
NO_POINTS = np.empty((0, 3))
# In place of train/episode_return, where that is not comparable with a score.
SHORTENED_RETURN = "train/shortened_episode_return"
ALWAYS_READ = (
    "episode_return",
    "return",
    "return_at_target",
    "steps_per_second",
    "episode_length",
    "length",
    "budget_spent",
    "eval_seconds",
)


@dataclasses.dataclass(eq=False)
class StoredRun:
    folder: Path
    shown_folder: str  # from the folder that was searched, with nothing private in it
    name: str
    config: Record  # empty for a run that has not begun
    record: Record  # the driver's, if it had one
    settings: Settings
    result: Record
    series: dict[str, np.ndarray]  # by metric: rows of step, time and value
    logged_keys: set[str]

    @functools.cached_property
    def traits(self) -> Traits:
        return traits_of(self.folder, self.config, self.record, self.settings)

    @property
    def algorithm(self) -> str | None:
        return self.config.get("algorithm")

    @property
    def seeds_in_process(self) -> int:
        return self.config.get("seeds_in_process", 1)

    @property
    def made_no_update(self) -> bool:
        """Tell whether it was to train, and did not. Earlier releases called that finished."""
        if self.result.get("status") != "finished" or self.settings.get("total_timesteps") == 0:
            return self.result.get("failure") == "NothingLearned"
        if self.result.get("ended_by_callback"):
            return False
        has_only_warmed_up = self.algorithm == "sac" and "train/mean_reward" in self.logged_keys
        has_only_warmed_up &= not any(key.startswith("loss/") for key in self.logged_keys)
        is_timed = bool(self.settings.get("time_budget"))
        return has_only_warmed_up or (is_timed and self.result.get("env_steps") == 0)

    @property
    def remarks(self) -> list[str]:
        """List the ways in which it was not trained as its settings say."""
        remarks = [plain_text(str(remark)) for remark in self.config.get("remarks", [])]
        if self.is_unfaithful:
            remarks.append("ran on an envpool that does not have the original task")
        if self.result.get("ended_by_callback"):
            remarks.append("ended early by a callback")
        if self.result.get("reached_target") is not None:
            remarks.append("stopped on reaching the target")
        progress = self.series.get("train/budget_spent", NO_POINTS)[:, VALUE]
        earlier_ends = [each.get("env_steps") for each in self.config.get("earlier_results", [])]
        has_trained_on = any(end not in (0, self.result.get("env_steps")) for end in earlier_ends)
        if has_trained_on or (np.diff(progress) < -0.02).any():
            remarks.append("had the budget extended, which set its schedules back")
        return remarks

    @property
    def status(self) -> str:
        stated = self.result.get("status", "unfinished")
        if self.made_no_update:
            return "failed"
        if stated != "finished" and self.record.get("status") in ("failed", "waiting"):
            return self.record["status"]
        return stated

    @property
    def ending(self) -> str:
        if self.made_no_update:
            return "the budget was over before the first update"
        return self.record.get("ending", "")

    @property
    def cut_episodes(self) -> int:
        """Of the final evaluation. An earlier release's show only if all of them were cut."""
        if "eval_cut_episodes" in self.result:
            return self.result["eval_cut_episodes"]
        lengths = self.series.get("eval/length", NO_POINTS)[-1:, VALUE]
        were_cut = (lengths >= (self.settings.get("eval_max_episode_steps") or np.inf)).any()
        return len(self.result.get("eval_returns", [])) if were_cut else 0

    @property
    def cut_length(self) -> int:
        stated = self.settings.get("eval_max_episode_steps") or 0
        return self.result.get("eval_cut_at_length") or stated

    @property
    def untrained_return(self) -> float | None:
        """Take the first return that was logged, unless the run has measured this itself."""
        if self.settings.get("init_from"):
            return None
        if self.result.get("untrained_return") is not None:
            return self.result["untrained_return"]
        for key in ("train/episode_return", SHORTENED_RETURN):
            if key in self.series:
                return float(self.series[key][0, VALUE])
        return None

    @property
    def backends(self) -> tuple[str, str]:
        """The sources of training and of evaluation."""
        training = self.settings.get("env_backend", "")
        return training, self.settings.get("eval_env_backend") or training

    @property
    def is_scored_as_trained(self) -> bool:
        training, scoring = self.backends
        is_changed = self.settings.get("eval_env_id") or self.settings.get("eval_env_kwargs")
        is_shortened = self.settings.get("train_max_episode_steps")
        return training == scoring and not (is_changed or is_shortened)

    @property
    def is_stock_task(self) -> bool:
        """Whether thresholds and scores that others have set for its id hold for it."""
        alterations = ("env_kwargs", "eval_env_kwargs", "env_wrappers", "eval_env_id")
        return not any(map(self.settings.get, alterations)) and not self.is_unfaithful

    @property
    def is_unfaithful(self) -> bool:
        """Tell whether an earlier release trained it on a task that envpool then had wrong."""
        is_early = self.config.get("versions", {}).get("envpool") in ("1.2.5", "1.2.6")
        is_listed = re.match(unfaithful_tasks(), self.settings["env_id"])
        return bool(is_early and is_listed and "envpool" in self.backends)

    @property
    def info_keys(self) -> list[str]:
        names = info_names(self.settings)
        return [name for name in names if {f"train/{name}", f"eval/{name}"} & self.series.keys()]


def info_names(settings: Settings) -> list[str]:
    sums = [f"{key}_sum" for key in settings.get("log_info_sum", [])]
    return list(dict.fromkeys(["success_rate", *settings.get("log_info", []), *sums]))


def read_series(rows: list[Record], keys: set[str], scored_after: int) -> dict[str, np.ndarray]:
    """Evaluations up to the step `scored_after` were under other conditions than the last."""
    clock = np.array([[row["step"], row["time"]] for row in rows], float).reshape(-1, 2)
    series = {}
    for key in keys:
        values = np.array([row.get(key) for row in rows], float)  # A missing one becomes NaN.
        is_there = np.isfinite(values)
        if key.startswith("eval/") and scored_after < clock[-1, STEP]:
            is_there &= clock[:, STEP] > scored_after
        if is_there.any():
            series[key] = np.column_stack([clock, values])[is_there]
    return series


def load_run(folder: Path, root: Path, metrics: Sequence[str]) -> StoredRun | None:
    config = read_json(folder / "config.json")
    record = read_json(record_path(folder))
    settings = config.get("settings") or record.get("settings")
    if not isinstance(settings, dict) or "env_id" not in settings:
        warn(f"{folder} is left out: its config.json is not a run's.")
        return None
    require(
        config.get("format", FORMAT) == FORMAT,
        f"{folder} has format {config.get('format')}, not {FORMAT}. Upgrade jitrl.",
    )
    if "needs_jitrl" in config:  # A file that ran alone stored none of the plug-ins' flags.
        settings = json.loads(json.dumps(vars(PluginFlags()))) | settings
    settings = settings | {"seed": record.get("seed", settings.get("seed"))}

    rows = read_metrics(folder)
    logged_keys = set().union(*rows) - {"step", "time"}
    names = [*ALWAYS_READ, *info_names(settings), *metrics]
    wanted = {*metrics, *(f"{side}/{name}" for side in ("train", "eval") for name in names)}
    stored_name = str(settings.get("exp_name") or config.get("algorithm"))
    name = public_name(stored_name, settings)
    relative = str(folder.relative_to(root.parent if folder == root else root))
    series = read_series(rows, wanted & logged_keys, config.get("scored_anew_after_step", -1))
    if settings.get("train_max_episode_steps") and "train/episode_return" in series:
        series[SHORTENED_RETURN] = series.pop("train/episode_return")
    return StoredRun(
        folder=folder,
        shown_folder=relative if name == stored_name else "",  # It is named after the run.
        name=name,
        config=config,
        record=record,
        settings=settings,
        result=read_json(folder / "result.json"),
        series=series,
        logged_keys=logged_keys,
    )


def timeline(run: StoredRun) -> np.ndarray:
    """The step and the time of each row, which no other run repeats."""
    return run.series.get("train/steps_per_second", NO_POINTS)[:, [STEP, TIME]]


def is_copy(run: StoredRun, other: StoredRun) -> bool:
    """Of `other`, or of what that was earlier. Copies that have gone separate ways are two runs."""
    is_behind = np.array_equal(timeline(run), timeline(other)[: len(timeline(run))])
    if run_id := run.config.get("run_id"):
        return run_id == other.config.get("run_id") and (is_behind or run.traits == other.traits)
    has_same_result = run.status != "finished" or run.result == other.result
    has_same_script = run.traits.get("script") in (None, other.traits.get("script"))
    has_same_settings = not differences(run.settings, other.settings)
    return is_behind and has_same_result and has_same_script and has_same_settings


def is_repeat(run: StoredRun, other: StoredRun) -> bool:
    """The same seed of the same experiment says nothing new, unless it began from another run."""
    has_same_start = run.settings.get("init_from") == other.settings.get("init_from")
    return has_same_start and run.traits == other.traits


def each_once(runs: list[StoredRun]) -> list[StoredRun]:
    """Of a run that is found twice, or a seed that was run twice, the furthest counts."""

    def advance(run: StoredRun) -> tuple[int, bool, bool]:
        return len(timeline(run)), run.status == "finished", "run_id" in run.config

    kept: dict[tuple[str, ...], list[StoredRun]] = collections.defaultdict(list)
    copies = set()
    repeats = set()
    for run in sorted(runs, key=advance, reverse=True):
        namesakes = kept[run.settings["env_id"], run.name, str(run.settings["seed"])]
        earlier = next((other for other in namesakes if is_repeat(run, other)), None)
        if any(is_copy(run, other) for other in namesakes):
            copies.add(run.folder)
        elif earlier and run.status == "finished" != earlier.status:
            repeats.add(earlier.folder)
            namesakes[namesakes.index(earlier)] = run
        elif earlier:
            repeats.add(run.folder)
        else:
            namesakes.append(run)
    if copies:
        warn(f"Copies of other runs are left out: {len(copies)}, such as {min(copies)}.")
    if repeats:
        warn(f"A seed that was run twice counts once. Left out: {len(repeats)}, as {min(repeats)}.")
    return [run for run in runs if run.folder not in copies and run.folder not in repeats]


def find_runs(roots: list[Path], metrics: Sequence[str] = ()) -> list[StoredRun]:
    """`metrics` are read besides those that every report shows."""
    found: dict[Path, tuple[Path, Path]] = {}
    for root in roots:
        require(root.is_dir(), f"{root} is not a folder.")
        folders = [path.parent for path in root.rglob("config.json")]
        for record in root.rglob("*.job.json"):
            folders.append(record.with_name(record.name.removesuffix(".job.json")))
        found |= {folder.resolve(): (folder, root) for folder in folders}
    loaded = (load_run(folder, root, metrics) for folder, root in sorted(found.values()))
    runs = [run for run in loaded if run]
    require(runs, f"There is no run in {', '.join(map(str, roots))}.")
    return each_once(runs)
