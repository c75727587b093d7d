"""What each release stored. tools/store_released_runs.py made the archives."""

import json
import os
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    ALGORITHMS,
    SMALL,
    arrays,
    checkpoints,
    jitrl,
    last_json,
    metrics,
    read,
    reformatted,
    run,
    summary,
)
from jitrl.run_folder import differences
from jitrl.script.module import import_script
from jitrl.script.sections import learning_identity, own_identity

pytestmark = pytest.mark.slow

RELEASES = ["77a3e57", "1a26164", "51053b9"]
RUNS = {"ppo": "ppo", "dppo": "dppo", "sac": "sac", "dict": "ppo"}
LATER_RUNS = {"recurrent": "ppo_recurrent", "masked": "ppo", "cameras": "ppo", "hindsight": "sac"}
STORED_RUNS = [
    *((release, *stored) for release in RELEASES for stored in RUNS.items()),
    *(("51053b9", *stored) for stored in LATER_RUNS.items()),
]
each_release = pytest.mark.parametrize("release", RELEASES)


def unpack(release, folder="."):
    with zipfile.ZipFile(Path(__file__).with_name(f"{release}.zip")) as archive:
        archive.extractall(folder)


def released_file(name):
    return import_script(Path(f"{name}.py").absolute())


@pytest.mark.parametrize(("release", "folder", "name"), STORED_RUNS)
def test_a_run_replays_to_the_same_returns_and_resumes(release, folder, name, capsys):
    unpack(release)
    stored, rows = read(f"{folder}/result.json"), metrics(folder)
    assert run(name, f"--watch {folder}") == 0
    assert last_json(capsys)["eval_returns"] == pytest.approx(stored["eval_returns"], rel=1e-3)

    config = read(f"{folder}/config.json")
    assert run(name, f"--resume {folder} --total-timesteps 320") == 0
    assert not capsys.readouterr().err
    assert metrics(folder)[:-1] == rows and metrics(folder)[-1]["step"] == 320
    after = read(f"{folder}/config.json")
    assert after["run_id"] == config["run_id"]
    assert after["earlier_scripts"] == [config["script_sha256"]]
    changed = set(differences(config["settings"], after["settings"]))
    assert changed - {"env_sources"} == {"total_timesteps"}  # The tests' own tasks do get edited.
    if name == "sac":
        assert arrays(f"{folder}/checkpoints/replay.npz")["replay/filled"] == 160


@each_release
@pytest.mark.parametrize("name", ["ppo", "dppo", "sac"])
def test_a_resumed_run_learns_as_it_would_have_under_the_released_file(release, name):
    """With the same next batch of experience, the two files take the same steps."""
    unpack(release)
    unpack(release, "old")
    assert run(released_file(name), f"--resume old/{name} --total-timesteps 288") == 0
    assert run(name, f"--resume {name} --total-timesteps 288") == 0
    expected, actual = (arrays(checkpoints(path)[-1]) for path in (f"old/{name}", name))
    for key, array in expected.items():
        np.testing.assert_allclose(actual[key], array, rtol=1e-3, atol=1e-4, err_msg=key)


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("ppo", "Pendulum-v1 --action-repeat 2"),
        ("ppo", "rich_envs:JaxNoise --env-backend jax --devices 2"),
        ("dppo", "Pendulum-v1 --env-backend gymnasium --risk-measure wang --risk-range -1 1"),
        ("ppo_recurrent", "LunarLanderContinuous-v3"),
        ("sac", "CartpoleSwingup-v1"),
        ("sac", "rich_envs:Studio"),
    ],
)
def test_a_seeded_run_gives_the_newest_release_s_checkpoint_to_the_bit(name, task):
    """With the compiler's options as users have them. Those of these tests round differently."""
    unpack(RELEASES[-1])
    flags = shlex.split(f"{SMALL[name]} --env-id {task} --total-timesteps 160 --eval-episodes 0")
    for folder, script in {"then": f"{name}.py", "now": ALGORITHMS[name].__file__}.items():
        command = [sys.executable, script, *flags, "--run-dir", folder]
        subprocess.run(command, env=os.environ | {"XLA_FLAGS": ""}, check=True)
    np.testing.assert_equal(*(arrays(checkpoints(folder)[-1]) for folder in ("now", "then")))


@each_release
def test_the_runs_are_reported(release):
    unpack(release)
    folders = [folder for stored_by, folder, _ in STORED_RUNS if stored_by == release]
    reported = [float(row["final_return_iqm"]) for row in summary(" ".join(folders))]
    stored = [read(f"{folder}/result.json")["eval_return_mean"] for folder in folders]
    assert sorted(reported) == sorted(stored)


@each_release
def test_an_unfinished_grid_goes_on_with_the_settings_that_it_stored(release):
    unpack(release)
    assert [(row["finished"], row["seeds"]) for row in summary()] == [("0", "2"), ("1", "2")]
    for path in [*Path("grid").glob("*/*/*.job.json"), *Path("grid").glob("*/*/*/config.json")]:
        stored = read(path)
        stored["settings"]["gamma"] = 0.875  # as if the default had been another
        path.write_text(json.dumps(stored))
    records = {path: read(path) for path in Path("grid").glob("*/*/*.job.json")}
    for kept in Path("grid").glob(".scripts/*/*.py"):
        kept.write_text("open('ran', 'w')")

    assert jitrl("run --suite grid.toml --out grid --jobs 2") == 0
    assert jitrl("run --suite grid.toml --out grid --gamma 0.5") == 2
    assert not Path("ran").exists()
    for path, record in records.items():
        settings = read(path.with_name(f"seed_{record['seed']}") / "config.json")["settings"]
        assert not differences(record["settings"], settings)
        legacy = ALGORITHMS[record["name"]].LEGACY
        lacking = {name: value for name, value in legacy.items() if name not in record["settings"]}
        assert record["status"] == "finished" or lacking.items() <= settings.items()
    assert sum(int(row["finished"]) for row in summary()) == 4


@each_release
def test_a_copy_of_a_released_file_is_benchmarked_and_a_tool_says_to_bundle_it(release, capfd):
    unpack(release)
    task = f"--env-ids Pendulum-v1 --total-timesteps 32 {SMALL['ppo']} --hidden-sizes 8 4"
    assert jitrl(f"run --algorithms ./ppo.py {task} --out mine") == 0
    result = read("mine/Pendulum-v1/ppo/seed_1/result.json")
    assert float(summary("mine")[0]["final_return_iqm"]) == result["eval_return_mean"]
    together = "run --algorithms ./ppo.py --env-ids BipedalWalker-v3 --env-backend jax"
    assert (
        jitrl(f"{together} --seeds-per-process 2") == jitrl("evaluate ppo --script ./ppo.py") == 2
    )
    assert capfd.readouterr().err.count("jitrl bundle") == 2


@each_release
@pytest.mark.parametrize("name", ["ppo", "dppo", "sac"])
def test_a_bundled_copy_keeps_its_own_part_and_plays_and_resumes_its_run(release, name, capsys):
    unpack(release)
    before = Path(f"{name}.py").read_text()
    assert jitrl(f"bundle {name}.py") == 0
    after = Path(f"{name}.py").read_text()
    assert before[before.index("class Actor") : before.index("def iterate")] in after
    assert after.startswith(before[: before.index("def tied_to_weights")])
    assert after.count("# /// script") == after.count('"tyro>=1.0"') == 1

    bundled = released_file(name)
    assert run(bundled, f"--watch {name}") == 0
    stored = read(f"{name}/result.json")["eval_returns"]
    assert last_json(capsys)["eval_returns"] == pytest.approx(stored, rel=1e-3)
    assert run(bundled, f"--resume {name} --total-timesteps 288") == 0


@pytest.mark.parametrize("release", RELEASES[:2])
def test_an_observation_that_hardly_varied_is_standardised_as_it_was(release):
    unpack(release)
    path = checkpoints("ppo")[-1]
    still = {"agent/observation_moments/variance": np.float32([1e-14, 0, 1])}
    np.savez(path, progress="{}", **arrays(path) | still)
    actions = []
    for ppo in (released_file("ppo"), ALGORITHMS["ppo"]):
        seams = ppo.seams() if hasattr(ppo, "seams") else ppo
        flags = seams.resolve_flags(["--watch", "ppo"])
        env = seams.make_evaluation_env(flags)
        agent, _ = ppo.load_agent(Path("ppo"), flags, env)
        actions.append(ppo.act(flags, env, agent, agent.observation_moments.mean[None] + 1e-4))
    np.testing.assert_allclose(*actions, rtol=1e-5)


@each_release
def test_a_formatted_released_copy_takes_the_new_core_and_stays_the_same_experiment(release):
    unpack(release)
    released = Path("ppo.py").read_bytes()
    Path("ppo.py").write_text(reformatted(released.decode()))
    assert own_identity(Path("ppo.py").read_bytes()) == own_identity(released)
    assert jitrl("bundle ppo.py") == 0
    assert own_identity(Path("ppo.py").read_bytes()) == own_identity(released)
    is_same_learning = learning_identity(Path("ppo.py").read_bytes()) == learning_identity(released)
    assert is_same_learning == (release == "51053b9")
