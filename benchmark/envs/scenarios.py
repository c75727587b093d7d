"""Generate procedural driving scenarios, in ScenarioNet's format."""

import contextlib
import fcntl
import importlib
import logging
import multiprocessing
import pickle
import signal
from pathlib import Path

from tqdm import tqdm

from ..driver.hardware import usable_cores
from ..errors import UsageError, require
from ..files import cache_folder, write_atomically

SUMMARY, MAPPING = "dataset_summary.pkl", "dataset_mapping.pkl"
MARKER = ".generated-by-jitrl"


def scenario_cache() -> Path:
    return cache_folder("pg-scenarios")


def scenario_path(folder: Path, index: int) -> Path:
    return folder / f"sd_pg_v1_{index:06d}.pkl"


def record_scenario(task: tuple[Path, int]) -> None:
    """Let MetaDrive's own driver cross the map of this seed, among traffic and road works."""
    from .metadrive_import import IDMPolicy, MetaDriveEnv, datasets

    folder, index = task
    road = dict(start_seed=index, map=2, traffic_density=0.15, accident_prob=0.5)
    driver = dict(agent_policy=IDMPolicy, crash_vehicle_done=False, crash_object_done=False)
    with contextlib.closing(MetaDriveEnv(road | driver | {"log_level": logging.ERROR})) as env:
        recorded, _ = env.export_scenarios(lambda _: [0, 0], index, 500, to_dict=False)
    _, _, files = datasets.extract_dataset_summary_and_mapping([recorded[index]], "pg", "v1")
    write_atomically(scenario_path(folder, index), pickle.dumps(*files.values()))


def write_index(folder: Path, count: int) -> None:
    """The summary's order gives each scenario its number. It is written last of all."""
    from .metadrive_import import datasets

    paths = [scenario_path(folder, index) for index in range(count)]
    summary = {path.name: pickle.loads(path.read_bytes())["metadata"] for path in paths}
    summary = datasets.dict_recursive_remove_array_and_set(summary)
    write_atomically(folder / MAPPING, pickle.dumps(dict.fromkeys(summary, "")))
    write_atomically(folder / SUMMARY, pickle.dumps(summary))


def generate(folder: Path, count: int) -> None:
    """Add the scenarios that are missing. Each is saved whole, so an interruption loses little."""
    try:
        importlib.import_module(".metadrive_import", __package__)
    except ImportError as error:
        raise UsageError(f"{error}.") from error
    folder.mkdir(parents=True, exist_ok=True)
    ours = (folder / MARKER).exists() or not any(folder.iterdir())
    require(ours, f"{folder} holds other files. Generate scenarios into a new folder.")

    with (folder / MARKER).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another process may be generating them.
        indexed = 0
        if (folder / SUMMARY).exists():
            indexed = len(pickle.loads((folder / SUMMARY).read_bytes()))
        count = max(count, indexed)
        missing = [(folder, n) for n in range(count) if not scenario_path(folder, n).exists()]
        if missing:
            workers = min(len(usable_cores()), len(missing))
            spawn = multiprocessing.get_context("spawn")
            with spawn.Pool(workers, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
                done = pool.imap_unordered(record_scenario, missing)
                list(tqdm(done, "Generating scenarios", count, initial=count - len(missing)))
        if indexed < count:
            write_index(folder, count)
