"""A run folder is data, and what is made to be shared holds no secret."""

import json
import shutil
import sys
from pathlib import Path

import helpers
import jitrl
import pytest
from helpers import SMALL, contents, kwargs, read, run, summary, train
from jitrl.secrets import shareable

PENDULUM = "--env-id Pendulum-v1 --env-backend gymnasium --total-timesteps 0 --eval-episodes 1"
TRAP = "open('ran', 'w')\n"
SECRET = "FAKE-5ecret"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return train("ppo", PENDULUM, tmp_path_factory.mktemp("stored") / "run")


def downloaded(stored, folder="theirs", **settings):
    shutil.copytree(stored, folder)
    config = read(f"{folder}/config.json")
    config["settings"] |= settings
    Path(folder, "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("folder", "trap", "settings"),
    [
        ("theirs", "theirs/script.py", {"env_id": "theirs.script:Pendulum-v1"}),
        ("theirs", "theirs/a.py", {"eval_env_id": "theirs.a:Pendulum-v1"}),
        ("theirs", "theirs/__init__.py", {"env_wrappers": ["theirs.Wrapper"]}),
        ("theirs/seed_1", "theirs/a.py", {"env_wrappers": ["theirs.a:Wrapper"]}),
        ("theirs", "theirs/a.py", {"env_kwargs": {"env": "theirs.a:Task"}}),
        ("theirs", "theirs/a.pkl", {"env_kwargs": {"data": "theirs/a.pkl"}}),
        ("theirs", "unused", {"env_wrappers": ["os:system"]}),
        ("theirs", "unused", {"env_wrappers": ["gymnasium:make"]}),
        ("theirs", "unused", {"env_id": "numpy:savetxt", "env_backend": "jax"}),
    ],
)
def test_no_code_that_a_stored_setting_names_is_run(stored, folder, trap, settings, capsys):
    downloaded(stored, folder, **settings)
    Path(trap).write_text(TRAP)
    for flag in ("--watch", "--resume", "--init-from"):
        assert run("ppo", f"{flag} {folder}") == 2
        assert "If you trust it" in capsys.readouterr().err
    assert jitrl.load_policy(folder)([1, 0, 0]).shape == (1,)
    Path(folder, "spaces.json").unlink()
    with pytest.raises(jitrl.UsageError):
        jitrl.load_policy(folder)
    assert not Path("ran").exists()


def test_it_is_run_once_the_user_names_it(stored):
    downloaded(stored, "lent", eval_env_id="lent.a:Pendulum-v1")
    Path("lent/a.py").write_text(TRAP)
    assert helpers.jitrl("evaluate lent --env-kwargs '{}'") == 2 and not Path("ran").exists()
    assert run("ppo", "--watch lent --eval-env-id lent.a:Pendulum-v1") == 0 and Path("ran").exists()


def test_nothing_beside_a_grid_s_copy_of_a_script_is_run():
    command = f"run --algorithms {helpers.SCRIPTED} --env-ids A --out grid"
    assert helpers.jitrl(command) == 0
    (kept,) = Path("grid").glob(".scripts/*/*.py")
    for path in (kept, kept.with_name("argparse.py")):
        path.write_text(TRAP)
    assert (
        helpers.jitrl(f"{command} --seeds 2 --dry-run")
        == helpers.jitrl(f"{command} --seeds 2")
        == 0
    )
    assert not Path("ran").exists()


@pytest.fixture
def wandb():
    import wandb

    yield wandb
    wandb.teardown()


def test_wandb_gets_no_secret_and_no_path_and_only_its_own_account_s_runs(wandb, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
    arguments = kwargs(api_key=SECRET, data=str(Path("data").absolute()))
    flags = f"--env-id odd_envs:Noting-v0 {arguments} --total-timesteps 16 --track"
    monkeypatch.setattr(sys, "argv", [__file__, arguments])
    folder = train("ppo", flags, Path("run").absolute())
    (log,) = folder.glob("wandb/offline-run-*/*.wandb")
    sent = log.read_bytes() + b"".join(contents(log.with_name("files")).values())
    assert b"api_key" in sent and b"loss/policy" in sent
    for private in (SECRET, Path.cwd(), f"{Path.home()}/", helpers.ROOT):
        assert str(private).encode() not in sent

    monkeypatch.setenv("WANDB_API_KEY", "b" * 40)
    assert run("ppo", "--resume run --total-timesteps 32") == 0
    assert list(folder.glob("wandb/offline-run-*/*.wandb")) == [log]


def test_a_sweep_s_folders_and_report_have_only_the_keys_that_differ_and_no_secret():
    values = [
        dict(api_key=SECRET, size=1),
        dict(api_key=SECRET, size=2),
        dict(api_key="other", size=2),
    ]
    sweep = " ".join(kwargs("", **each, same=7) for each in values)
    task = f"--env-ids odd_envs:Noting-v0 --total-timesteps 0 {SMALL['ppo']} --jobs 2"
    assert helpers.jitrl(f"run --algorithms ppo {task} --env-kwargs {sweep} --out grid") == 0
    assert [row["algorithm"] for row in summary(Path("grid").absolute())] == [
        "ppo api_key=***#1 size=1",
        "ppo api_key=***#1 size=2",
        "ppo api_key=***#2 size=2",
    ]
    assert not any(SECRET in str(path) for path in Path("grid").rglob("*"))
    for content in contents("report").values():
        assert SECRET.encode() not in content and bytes(Path.cwd()) not in content


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ({"db": {"Password": 1234, "has_key": True}}, {"db": {"Password": "***", "has_key": True}}),
        ({"hf_token": "x", "num_tokens": 5}, {"hf_token": "***", "num_tokens": 5}),
        ({"url": "tcp://me:pw@host/a?token=x&b=1"}, {"url": "tcp://***@host/a?token=***&b=1"}),
        (["/home/ada/robots/arm.xml", "/home/ada", "/data/ada/x"], [".../arm.xml", "~", ".../x"]),
        (
            {"actor_keys": ["a/b"], "id": "ALE/Pong-v5"},
            {"actor_keys": ["a/b"], "id": "ALE/Pong-v5"},
        ),
    ],
)
def test_what_is_hidden_and_what_is_not(given, shown):
    assert shareable(given) == shown


def test_the_code_of_a_user_s_task_is_part_of_a_run_s_identity(capsys):
    def write_task(pay):
        Path("pay_of_task.py").write_text(f"PAY = {pay}\n")

    Path("own_task.py").write_text(
        "import odd_envs\nfrom pay_of_task import PAY\n"
        "odd_envs.register('Own', pay=lambda self, action: PAY)\n"
    )
    flags = f"--total-timesteps 16 {SMALL['ppo']}"
    write_task(1)
    command = f"run --algorithms ppo --env-ids own_task:Own-v0 {flags} --out grid"
    assert helpers.jitrl(command) == 0
    write_task(100)
    assert helpers.jitrl(f"{command} --seeds 2") == 2
    assert "module pay_of_task" in capsys.readouterr().err
    train("ppo", f"--env-id own_task:Own-v0 {flags} --seed 2", "grid/by_hand")
    assert sorted(row["final_return_iqm"] for row in summary()) == ["5.0", "500.0"]

    (folder,) = Path("grid").glob("*/ppo/seed_1")
    earlier = read(folder / "config.json")["settings"]["env_sources"]
    assert run("ppo", f"--resume {folder} --total-timesteps 32") == 0
    assert read(folder / "config.json")["earlier_env_sources"] == [earlier]
