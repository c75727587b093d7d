"""What release 77a3e57 stored and offered. tools/store_released_runs.py made the archive."""

import ast
import importlib
import inspect
import json
import shlex
import zipfile
from pathlib import Path

import jax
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
    run,
    summary,
)
from jitrl.run_folder import differences
from jitrl.script.module import import_script

ARCHIVE = zipfile.ZipFile(Path(__file__).with_name("released") / "77a3e57.zip")
RUNS = {"ppo": "ppo", "dppo": "dppo", "sac": "sac", "dict": "ppo"}
FROM_THE_RUNTIME = ("main", "resolve_flags", "make_evaluation_env", "evaluate", "load_agent")
NEEDS_AN_EXTRA = ("cluster", "driving", "metadrive_import", "envpool_adapter", "training")


@pytest.fixture(autouse=True)
def unpacked(empty_working_folder):
    with zipfile.ZipFile(ARCHIVE.filename) as archive:
        archive.extractall()


@pytest.mark.parametrize(("folder", "name"), RUNS.items())
def test_a_run_replays_to_the_same_returns_and_resumes(folder, name, capsys):
    stored, rows = read(f"{folder}/result.json"), metrics(folder)
    assert run(name, f"--watch {folder}") == 0
    assert last_json(capsys)["eval_returns"] == pytest.approx(stored["eval_returns"], rel=1e-3)

    config = read(f"{folder}/config.json")
    assert run(name, f"--resume {folder} --total-timesteps 320") == 0
    assert not capsys.readouterr().err
    assert metrics(folder)[:-1] == rows and metrics(folder)[-1]["step"] == 320
    after = read(f"{folder}/config.json")
    assert (after["run_id"], after["earlier_scripts"]) == (
        config["run_id"],
        [config["script_sha256"]],
    )
    assert differences(config["settings"], after["settings"]) == ["total_timesteps"]
    if name == "sac":
        assert arrays("sac/checkpoints/replay.npz")["replay/filled"] == 160


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_resumed_run_learns_as_it_would_have_under_the_released_file(name):
    """With the same next batch of experience, the two files take the same steps."""
    Path("old").mkdir()
    ARCHIVE.extractall("old")
    released = import_script(Path(f"{name}.py").absolute())
    assert run(released, f"--resume old/{name} --total-timesteps 288") == 0
    assert run(name, f"--resume {name} --total-timesteps 288") == 0
    expected, actual = (arrays(checkpoints(path)[-1]) for path in (f"old/{name}", name))
    for key, array in expected.items():
        np.testing.assert_allclose(actual[key], array, rtol=1e-3, atol=1e-4, err_msg=key)


def test_the_runs_are_reported():
    reported = [float(row["final_return_iqm"]) for row in summary(" ".join(RUNS))]
    assert sorted(reported) == sorted(
        read(f"{run}/result.json")["eval_return_mean"] for run in RUNS
    )


def test_an_unfinished_grid_goes_on_with_the_settings_that_it_stored():
    assert [(row["finished"], row["seeds"]) for row in summary()] == [("0", "2"), ("1", "2")]
    records = {path: read(path) for path in Path("grid").glob("*/*/*.job.json")}
    for path, record in records.items():  # as if the default had been another
        record["settings"]["gamma"] = 0.875
        path.write_text(json.dumps(record))
    for path in Path("grid").glob("*/*/*/config.json"):
        config = read(path)
        config["settings"]["gamma"] = 0.875
        path.write_text(json.dumps(config))

    assert jitrl("run --suite grid.toml --out grid") == 0
    assert jitrl("run --suite grid.toml --out grid --seeds 3 --dry-run") == 0
    assert jitrl("run --suite grid.toml --out grid --gamma 0.5") == 2
    for path, record in records.items():
        settings = read(path.with_name(f"seed_{record['seed']}") / "config.json")["settings"]
        assert not differences(record["settings"], settings)
        legacy = ALGORITHMS[record["name"]].LEGACY
        if record["status"] != "finished":
            assert {name: settings[name] for name in legacy} == legacy
    assert [row["finished"] for row in summary()] == ["1"] * 4  # by the scripts that trained them


def test_a_user_s_copy_of_a_released_file_is_benchmarked():
    task = f"--env-ids Pendulum-v1 --total-timesteps 32 {SMALL['ppo']}"
    assert jitrl(f"run --algorithms ./ppo.py {task} --out mine") == 0
    result = read("mine/Pendulum-v1/ppo/seed_1/result.json")
    assert float(summary("mine")[0]["final_return_iqm"]) == result["eval_return_mean"]


def parameters(offered):
    if inspect.isclass(offered):
        return list(inspect.get_annotations(offered))
    return list(inspect.signature(offered).parameters)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_algorithm_file_still_offers_its_names_and_flags(name):
    released, text = import_script(Path(f"{name}.py").absolute()), Path(f"{name}.py").read_text()
    above = ast.parse(text.partition("# Runtime:")[0]).body
    names = [node.name for node in above if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    for offered in [*names, *FROM_THE_RUNTIME]:
        before = parameters(getattr(released, offered))
        assert parameters(getattr(ALGORITHMS[name], offered))[: len(before)] == before, offered
    assert set(parameters(released.Flags)) <= set(parameters(ALGORITHMS[name].Flags))


@pytest.mark.parametrize(("module", "names"), json.loads(ARCHIVE.read("names.json")).items())
def test_a_module_still_offers_its_names(module, names):
    if module.rpartition(".")[2] in NEEDS_AN_EXTRA:
        pytest.importorskip(module, exc_type=ImportError)
    for name, before in names.items():
        offered = getattr(importlib.import_module(module), name)
        assert parameters(offered)[: len(before)] == before, name


def test_a_program_that_plays_a_stored_policy_itself_still_works():
    ppo = ALGORITHMS["ppo"]
    flags = ppo.resolve_flags(shlex.split("--watch ppo"))
    env = ppo.make_evaluation_env(flags)
    agent, progress = ppo.load_agent(Path("ppo"), flags, env)
    state, total, step = env.reset(), 0, jax.jit(env.step)
    for _ in range(20):
        state = step(state, ppo.act(flags, env, agent, state.last.observation))
        total += state.last.reward
    episodes = ppo.evaluate(flags, agent, Path("unused.mp4"))
    stored = read("ppo/result.json")["eval_returns"]
    assert progress.step == 256
    assert total.tolist() == pytest.approx(stored, rel=1e-3)
    assert [episode["return"] for episode in episodes] == pytest.approx(stored, rel=1e-3)


def test_an_observation_that_hardly_varied_is_standardised_as_it_was():
    path = checkpoints("ppo")[-1]
    still = {"agent/observation_moments/variance": np.float32([1e-9, 0, 1])}
    np.savez(path, progress="{}", **arrays(path) | still)
    actions = []
    for ppo in (import_script(Path("ppo.py").absolute()), ALGORITHMS["ppo"]):
        flags = ppo.resolve_flags(["--watch", "ppo"])
        env = ppo.make_evaluation_env(flags)
        agent, _ = ppo.load_agent(Path("ppo"), flags, env)
        actions.append(ppo.act(flags, env, agent, agent.observation_moments.mean[None] + 1e-4))
    np.testing.assert_allclose(*actions, rtol=1e-5)
