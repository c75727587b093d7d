"""`jitrl run`, with real processes."""

import csv
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import SCRIPTED, SMALL, is_gone, jitrl, read, started, starts, train, wait_until
from jitrl.driver.hardware import divide, usable_cores

pytestmark = pytest.mark.slow

RUN = f"run --algorithms {SCRIPTED} --out grid"


def folder(env_id="A", seed=1):
    return Path("grid", env_id, "scripted_run", f"seed_{seed}")


def test_a_dry_run_shows_the_runs_and_their_time_and_writes_nothing(capsys):
    assert jitrl(f"{RUN} --env-ids A B --seeds 1 2 3 --time-budget 600 --dry-run") == 0
    output = capsys.readouterr().out
    assert output.count("scripted_run.py --env-id") == 6 and "1:00:00" in output
    assert not Path("grid").exists()


def test_repeating_the_command_runs_only_what_is_left_also_on_nfs(nfs):
    assert jitrl(f"{RUN} --env-ids A") == 0
    assert jitrl(f"{RUN} --env-ids A --seeds 1 2") == 0
    assert [len(starts(folder(seed=seed))) for seed in (1, 2)] == [1, 1]


def test_changed_settings_are_refused_even_for_a_new_seed(capsys):
    assert jitrl(f"{RUN} --env-ids A --score 1") == 0
    assert jitrl(f"{RUN} --env-ids A --score 2 --seeds 2") == 2
    assert "score 1, not 2" in capsys.readouterr().err
    assert not folder(seed=2).exists()


def test_a_crash_and_a_hang_are_recorded_and_do_not_stop_the_others(capsys):
    assert jitrl(f"{RUN} --env-ids crash hang A --hang-timeout 2") == 1
    errors = capsys.readouterr().err
    assert "crash, seed 1, exit status 1" in errors and "hang, seed 1, hung" in errors
    assert "the wheels came off" in folder("crash").with_suffix(".log").read_text()
    assert read(folder() / "result.json")["status"] == "finished"
    assert not psutil.pid_exists(starts(folder("hang"))[0]["pid"])


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGHUP, 129), (signal.SIGKILL, -9)]
)
def test_a_stopped_driver_leaves_no_orphan_and_the_next_one_resumes(number, status, capsys):
    command = f"{RUN} --env-ids A --wait-for {Path('go').absolute()}"
    with started("-m", "jitrl", *shlex.split(command)) as driver:
        wait_until(lambda: starts(folder()), driver)
        children = psutil.Process(driver.pid).children(recursive=True)
        assert jitrl(command) == 2
        assert "Another jitrl command" in capsys.readouterr().err
        driver.send_signal(number)
        assert driver.wait() == status
    wait_until(lambda: all(map(is_gone, children)))
    assert read(folder() / "result.json")["status"] == "interrupted"
    Path("go").touch()
    assert jitrl(command) == 0
    assert [start["resumed"] for start in starts(folder())] == [False, True]


def test_a_driver_whose_reader_has_gone_stops_its_runs_in_good_order():
    command = f"{RUN} --env-ids A --wait-for never"
    with started("-m", "jitrl", *shlex.split(command)) as driver:
        wait_until(lambda: starts(folder()), driver)
        driver.stdout.close()
        driver.send_signal(signal.SIGINT)
        assert driver.wait() == 130
    assert read(folder().with_suffix(".job.json"))["status"] == "interrupted"


def write_copy(path, bonus):
    """Its runs score `bonus` more. It imports a neighbour, as a user's copy may."""
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).with_name("neighbour.py").write_text("NOTHING = 0\n")
    score = f"flags.score + flags.seed + neighbour.NOTHING + {bonus}"
    text = SCRIPTED.read_text().replace("flags.score + flags.seed", score)
    Path(path).write_text(f"import neighbour\n{text}")


def scores(pattern="grid/*/*/*/result.json"):
    return [read(path)["eval_return_mean"] for path in sorted(Path().glob(pattern))]


def test_a_grid_keeps_to_the_version_of_the_script_that_it_began_with_and_refuses_an_edited_one(
    capsys,
):
    write_copy("work/mine.py", 100)
    command = "run --algorithms work/mine.py --out grid --wait-for go --env-ids A"
    with started("-m", "jitrl", *shlex.split(f"{command} --seeds 1 2")) as driver:
        wait_until(lambda: starts("grid/A/mine/seed_1"), driver)
        write_copy("work/mine.py", 200)
        Path("go").touch()
        assert driver.wait() == 0
    assert jitrl(f"{command} --seeds 3") == 2
    kept = capsys.readouterr().err.split()[-1]
    assert jitrl(f"{command.replace('work/mine.py', kept)} --seeds 3") == 0
    assert scores() == [101, 102, 103]


def test_a_script_that_never_got_going_can_be_mended():
    Path("mine.py").write_text(SCRIPTED.read_text().replace('"crash"', '"A"'))
    assert jitrl("run --algorithms mine.py --env-ids A --out grid") == 1
    write_copy("mine.py", 100)
    assert jitrl("run --algorithms mine.py --env-ids A --out grid") == 0
    assert scores() == [101]


def test_a_known_name_with_another_script_is_refused(capsys):
    for script, bonus, status in [
        ("one/mine.py", 1, 0),
        ("two/mine.py", 2, 2),
        ("moved/mine.py", 1, 0),
    ]:
        write_copy(script, bonus)
        assert jitrl(f"run --algorithms {script} --env-ids A --out grid") == status
    assert capsys.readouterr().err.count("a different version") == 1


def test_a_grid_with_a_warm_start_resumes():
    task = "--env-backend jax --total-timesteps 32"
    train("ppo", f"--env-id tiny_envs:JaxCounter {task}", "first")
    command = f"run --algorithms ppo --env-ids tiny_envs:JaxCounter {task} {SMALL['ppo']}"
    assert jitrl(f"{command} --init-from first --out grid") == 0
    (result,) = Path("grid").glob("*/*/*/result.json")
    result.unlink()
    assert jitrl(f"{command} --init-from first --out grid") == 0
    assert read(result)["env_steps"] == 32


@pytest.mark.skipif(len(usable_cores()) < 2, reason="one core cannot be divided")
def test_each_job_has_its_own_cores_a_share_of_the_gpu_and_a_group(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert jitrl(f"{RUN} --env-ids A --seeds 1 2 --jobs 2 --track") == 0
    (first,), (second,) = starts(folder(seed=1)), starts(folder(seed=2))
    assert len(first["cores"]) == len(second["cores"]) == len(usable_cores()) // 2
    assert not set(first["cores"]) & set(second["cores"])
    assert first["CUDA_VISIBLE_DEVICES"] == "3"
    assert 0.4 < float(first["XLA_PYTHON_CLIENT_MEM_FRACTION"]) < 0.5
    assert first["WANDB_RUN_GROUP"] == second["WANDB_RUN_GROUP"] == "grid scripted_run A"
    assert first["WANDB_TAGS"] == "grid,scripted_run,A"
    assert read(folder() / "config.json")["settings"]["track"]


def test_gpus_are_dealt_out_in_turn():
    shares = divide(4, list(range(9)), ["a", "b"])
    assert [share.cores for share in shares] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert [(share.gpu, share.gpu_fraction) for share in shares] == [("a", 0.5), ("b", 0.5)] * 2


def test_a_real_algorithm_goes_from_grid_to_report_and_the_driver_never_imports_jax():
    run = f"run --algorithms ppo --env-ids Pendulum-v1 --total-timesteps 64 {SMALL['ppo']}"
    program = f"""import sys
from jitrl.cli import main
assert main({run.split()}) == main(["report", "runs/grid"]) == 0
assert "jax" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], check=True)
    (row,) = csv.DictReader(Path("runs/grid/report/summary.csv").read_text().splitlines())
    result = read("runs/grid/Pendulum-v1/ppo/seed_1/result.json")
    assert float(row["final_return_iqm"]) == result["eval_return_mean"] < 0
