"""Checkpoints, resuming, watching and warm starts."""

import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    ALGORITHMS,
    ROOT,
    SMALL,
    arrays,
    checkpoints,
    contents,
    edited,
    kwargs,
    last_json,
    metrics,
    read,
    run,
    summary,
    train,
)
from jitrl.algos import ppo
from tensorboardX.proto.event_pb2 import Event
from tiny_envs import Counter

PENDULUM = "--env-id Pendulum-v1 --total-timesteps 96"
JAX_COUNTER = "--env-id tiny_envs:JaxCounter --env-backend jax"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    flags = f"{PENDULUM} --checkpoint-every-seconds 0 --keep-checkpoints 2 --eval-every-steps 48"
    return train("ppo", flags, tmp_path_factory.mktemp("stored") / "run")


@pytest.fixture
def folder(stored):
    return Path(shutil.copytree(stored, "run"))


def test_the_folder_holds_what_the_manual_says(folder):
    config, result, rows = (
        read(folder / "config.json"),
        read(folder / "result.json"),
        metrics(folder),
    )
    assert (config["format"], config["algorithm"], config["env_backend"]) == (1, "ppo", "envpool")
    assert (result["status"], result["env_steps"]) == ("finished", 96)
    assert result["eval_return_mean"] == pytest.approx(np.mean(result["eval_returns"]))
    assert result["wall_seconds"] > result["compile_seconds"] + result["eval_seconds"] > 0
    assert [row["step"] for row in rows] == [16, 32, 48, 64, 80, 96]
    assert [row["step"] for row in rows if "eval/return" in row] == [48, 96]
    assert [int(path.stem[5:]) for path in checkpoints(folder)] == [80, 96]


def test_tensorboard_has_the_same_metrics(folder):
    data, logged = next(folder.glob("events*")).read_bytes(), {}
    while data:  # A record is a length, a checksum, an event and a checksum.
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        logged |= {(event.step, each.tag): each.simple_value for each in event.summary.value}
    rows = metrics(folder)
    assert logged == pytest.approx({(r["step"], k): r[k] for r in rows for k in r if "/" in k})


def test_watching_repeats_the_final_and_the_best_evaluation(folder, capsys):
    assert run("ppo", f"--watch {folder}") == 0
    assert last_json(capsys)["eval_returns"] == read(folder / "result.json")["eval_returns"]
    assert run("ppo", f"--watch {folder} --checkpoint best") == 0
    best = max(row.get("eval/return", -np.inf) for row in metrics(folder))
    assert last_json(capsys)["eval_return_mean"] == best


def test_evaluating_and_saving_do_not_change_the_numbers(folder):
    plain = arrays(checkpoints(train("ppo", PENDULUM, "plain"))[-1])
    np.testing.assert_equal(plain, arrays(checkpoints(folder)[-1]))


def test_a_warm_start_takes_the_agent_and_nothing_else(folder):
    assert run("ppo", f"--init-from {folder} --total-timesteps 0 --run-dir warm") == 0
    before, after = arrays(checkpoints(folder)[-1]), arrays(checkpoints("warm")[-1])
    for name in (name for name in before if name.startswith("agent")):
        np.testing.assert_array_equal(before[name], after[name])
    assert (before["optimiser_state/1/count"], after["optimiser_state/1/count"]) == (12, 0)


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("ppo", f"{PENDULUM} --run-dir run", "not empty"),
        ("ppo", "--resume run --gamma 0.5", "--gamma cannot change"),
        ("ppo", "--watch run --hidden-sizes 9", "--hidden-sizes cannot change"),
        ("ppo", "--init-from run --env-id CartPole-v1", "does not fit"),
        ("ppo", "--init-from run --activation relu", "--activation cannot change"),
        ("ppo", "--init-from run --no-normalise-observations", "observations cannot change"),
        ("ppo", "--resume run --init-from other", "--init-from cannot change"),
        ("sac", "--resume run", "Use ppo.py"),
    ],
)
def test_a_refusal_leaves_the_run_as_it_was(folder, name, flags, words, capsys):
    before = contents(folder)
    assert run(name, flags) == 2
    assert words in capsys.readouterr().err
    assert contents(folder) == before


def test_a_folder_in_use_is_refused_also_on_nfs(folder, capsys, nfs):
    with ppo.Run(ppo.Flags(resume=str(folder)), launch_time=0) as held:
        held.lock()
        assert run("ppo", f"--resume {folder}") == 2
    assert "Another process" in capsys.readouterr().err


def test_default_folders_differ():
    for _ in range(2):
        assert run("ppo", f"{SMALL['ppo']} {JAX_COUNTER} --total-timesteps 0") == 0
    assert len(list(Path("runs").iterdir())) == 2


def test_a_run_follows_its_folder_and_leaves_the_old_name_to_another(monkeypatch):
    def move_at_step_20(env, action):
        if env.lifetime == 20 and not Path("moved").exists():
            Path("run").rename("moved")
            Path("run").mkdir()
        return step(env, action)

    step = Counter.step
    monkeypatch.setattr(Counter, "step", move_at_step_20)
    train("ppo", "--env-id tiny_envs:Counter-v0 --total-timesteps 96 --capture-video")
    assert not list(Path("run").iterdir())
    assert read("moved/result.json")["env_steps"] == metrics("moved")[-1]["step"] == 96
    assert checkpoints("moved") and list(Path("moved/videos").iterdir())


def test_a_warm_start_inherits_the_task_unless_a_flag_says_otherwise(capsys):
    train("ppo", f"{JAX_COUNTER} {kwargs(length=6)} --action-repeat 2 --total-timesteps 0")
    assert run("ppo", "--init-from run --total-timesteps 0 --run-dir warm") == 0
    assert (metrics("warm")[-1]["eval/return"], metrics("warm")[-1]["eval/length"]) == (6, 3)

    def task(flags):
        resolved = ppo.seams().resolve_flags(shlex.split(f"--init-from run {flags}"))
        return resolved.env_backend, resolved.env_kwargs, resolved.action_repeat

    assert task(f"--action-repeat 1 {kwargs()}") == ("jax", {}, 1)
    assert task("--env-id Pendulum-v1") == ("envpool", {}, 2)


def test_a_warm_start_of_dppo_may_change_a_risk_that_its_networks_do_not_see():
    train("dppo", f"{JAX_COUNTER} --total-timesteps 0")
    assert run("dppo", "--init-from run --risk-measure cvar --print-config") == 0
    assert run("dppo", "--init-from run --risk-measure cvar --risk-range 0.1 1") == 2
    assert run("dppo", "--watch run --risk-measure cvar") == 2


@pytest.mark.parametrize(
    ("first", "steps"),
    [("--total-timesteps 64", 64), ("--total-timesteps 64 --time-budget 1h", 64), ("", None)],
)
def test_more_time_lifts_only_a_step_budget_that_came_from_a_preset(first, steps):
    preset = "PRESETS: dict[str, dict[str, Any]] = {"
    mine = edited("ppo", (preset, preset + '"jax": dict(total_timesteps=64),'))
    train(mine, f"{JAX_COUNTER} {first}")
    assert run(mine, "--resume run --env-backend auto") == 0
    for file in (mine, ppo):  # whose presets differ
        flags = file.seams().resolve_flags(["--resume", "run", "--time-budget", "2h"])
        assert (flags.total_timesteps, flags.time_budget) == (steps, 7200)


@pytest.mark.parametrize("budget", ["--total-timesteps 16", "--time-budget 0.001"])
@pytest.mark.parametrize("planned", [96, 5000])
def test_a_budget_that_is_already_spent_leaves_the_record_true(folder, budget, planned):
    config = read(folder / "config.json")
    config["settings"]["total_timesteps"] = planned
    (folder / "config.json").write_text(json.dumps(config))
    if planned > 96:  # It was then killed, and has no result.
        (folder / "result.json").unlink()
    assert run("ppo", f"--resume {folder} {budget}") == 0
    settings = read(folder / "config.json")["settings"]
    assert (settings["total_timesteps"], settings["time_budget"]) == (96, None)


def test_only_the_damaged_lines_of_the_log_are_lost(folder, capsys):
    lines = (folder / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    lines[0], lines[2], lines[3] = b'{"step": 16, "ti\xff\n', b"[]\n", b'{"step": "x"}\n'
    (folder / "metrics.jsonl").write_bytes(b"".join(lines))
    assert run("ppo", f"--resume {folder} --total-timesteps 112") == 0
    assert [row["step"] for row in metrics(folder)] == [32, 80, 96, 112]
    assert capsys.readouterr().err.count("is damaged") == 3


def test_stray_files_among_the_checkpoints_are_passed_over_and_kept(folder):
    newest = checkpoints(folder)[-1]
    strays = [newest.with_name(name) for name in (f"{newest.stem} (copy).npz", "step_best.npz")]
    for stray in strays:
        shutil.copy(newest, stray)
    assert run("ppo", f"--resume {folder} --total-timesteps 128 --keep-checkpoints 1") == 0
    assert metrics(folder)[-1]["step"] == 128 and all(stray.exists() for stray in strays)


def damage(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 400] = bytes(400)
    path.write_bytes(content)


def test_resume_falls_back_to_an_older_checkpoint_and_rewinds_the_log(folder, capsys):
    damage(checkpoints(folder)[-1])
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 112, "ti')
    assert run("ppo", f"--resume {folder} --total-timesteps 128") == 0
    assert "is damaged" in capsys.readouterr().err
    assert [row["step"] for row in metrics(folder)] == list(range(16, 129, 16))


def test_with_every_checkpoint_damaged_nothing_is_overwritten(folder, capsys):
    for path in checkpoints(folder):
        damage(path)
    assert run("ppo", f"--resume {folder}") == 2
    assert "no intact checkpoint" in capsys.readouterr().err
    assert len(checkpoints(folder)) == 2 and (folder / "result.json").exists()


def test_the_step_counter_passes_two_to_the_31(folder):
    path = checkpoints(folder)[-1]
    progress = json.dumps({"step": 2**31 - 16, "seconds": 1000.0})
    np.savez(path.with_name(f"step_{2**31 - 16:015d}.npz"), progress=progress, **arrays(path))
    assert run("ppo", f"--resume {folder} --total-timesteps {2**31 + 32}") == 0
    assert [row["step"] - 2**31 for row in metrics(folder)[-3:]] == [0, 16, 32]
    assert metrics(folder)[-1]["time"] > 1000


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_resumed_learner_ends_exactly_where_an_unbroken_one_does(name):
    """The task is deterministic, and its episodes end with the iterations."""
    env_id = "tiny_envs:DiscreteJaxCounter" if name == "dqn" else "tiny_envs:JaxCounter"
    task = f"--env-id {env_id} --env-backend jax --total-timesteps 128"
    whole = train(name, f"{task} --checkpoint-every-seconds 0 --keep-checkpoints 9", "whole")
    expected, broken = arrays(checkpoints(whole)[-1]), Path(shutil.copytree(whole, "broken"))
    for path in checkpoints(broken)[4:]:
        path.unlink()
    if name in ("sac", "dqn"):  # Take the buffer back to step 64 as well.
        path = broken / "checkpoints" / "replay.npz"
        earlier = {"replay/position": np.int32(32), "replay/filled": np.int32(32)}
        np.savez(path, progress="{}", **arrays(path) | earlier)
    assert run(name, f"--resume {broken}") == 0
    np.testing.assert_equal(arrays(checkpoints(broken)[-1]), expected)
    # Format 1: a release that changes these names or shapes must migrate stored checkpoints.
    layout = read(ROOT / "tests/released/checkpoint_format_1.json")[name]
    assert {key: list(expected[key].shape) for key in layout} == layout


def test_an_environment_with_a_state_dict_is_saved_with_the_run():
    folder = train("ppo", "--env-id tiny_envs:Remembering-v0 --log-info count --total-timesteps 32")
    assert run("ppo", f"--resume {folder}") == 0  # Nothing is left to do, and nothing is lost.
    assert run("ppo", f"--resume {folder} --total-timesteps 48") == 0
    assert metrics(folder)[-1]["train/count"] == np.mean([16 + 3, 16 + 7])


def test_one_command_starts_goes_on_and_finds_the_run_finished():
    command = f"{SMALL['ppo']} {JAX_COUNTER} --total-timesteps 64 --checkpoint-every-seconds 0"
    command += " --run-dir run --resume-if-present"
    assert run("ppo", command) == 0
    finished, run_id = contents("run"), read("run/config.json")["run_id"]
    assert run("ppo", command) == 0 and contents("run") == finished
    Path("run/result.json").unlink()
    checkpoints("run")[-1].unlink()
    assert run("ppo", command) == 0 and read("run/config.json")["run_id"] == run_id
    assert [row["step"] for row in metrics("run")] == [16, 32, 48, 64]


def test_the_disk_is_synced_for_checkpoints_and_not_for_rows(monkeypatch):
    counts = []
    for steps in (32, 320):
        synced = []
        monkeypatch.setattr(os, "fsync", synced.append)
        train("ppo", f"{JAX_COUNTER} --total-timesteps {steps}", f"run{steps}")
        counts.append(len(synced))
    assert counts[0] == counts[1] > 0


def test_a_resume_takes_the_lock_before_it_reads_a_checkpoint(folder, monkeypatch):
    """Or a requeued job would set aside, as damaged, what the old job had saved meanwhile."""
    events, lock, read_checkpoint = [], ppo.Run.lock, ppo.read_checkpoint
    monkeypatch.setattr(ppo.Run, "lock", lambda run: events.append("lock") or lock(run))
    monkeypatch.setattr(
        ppo, "read_checkpoint", lambda p: events.append("read") or read_checkpoint(p)
    )
    assert run("ppo", f"--resume {folder}") == 0
    assert events == ["lock", "read"]


def test_a_mistake_while_tracing_leaves_the_folder_free():
    mine = edited("ppo", ("    ratio = jnp.exp(log_ratio)", "    ratio = jnp.exp(log_ration)"))
    with pytest.raises(NameError):
        train(mine, PENDULUM)
    assert read(train("ppo", PENDULUM) / "result.json")["status"] == "finished"


@pytest.mark.parametrize(
    "task",
    ["Pendulum-v1", "Pendulum-v1 --env-backend gymnasium", "rich_envs:JaxTally --env-backend jax"],
)
def test_only_training_episodes_are_shortened_and_the_run_and_its_report_say_so(task, capsys):
    flags = f"--env-id {task} --train-max-episode-steps 5 --total-timesteps 32"
    last = metrics(train("ppo", flags))[-1]
    assert last["train/episode_length"] == last["train/max_episode_steps"] == 5
    assert last["eval/length"] == (50 if "Jax" in task else 200)
    output = capsys.readouterr().out
    assert "not comparable" in output and "in episodes cut at 5 steps" in output
    summary("run")
    curves = Path("report/curves.csv").read_text()
    assert "train/shortened_episode_return" in curves and "train/episode_return" not in curves
