"""Videos, the window and Weights & Biases."""

from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pygame
import pytest
from helpers import SMALL, kwargs, last_json, metrics, read, run, train

COUNTER = "--env-id tiny_envs:Counter-v0 --total-timesteps 32"


def frames(folder):
    with imageio.get_reader(next(Path(folder).glob("videos/*.mp4"))) as video:
        return np.array(list(video.iter_data()))


def test_the_video_and_the_window_show_the_episode(monkeypatch):
    shown = []
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(
        pygame.display, "flip", lambda: shown.append(pygame.display.get_surface().get_at((0, 0)).r)
    )
    folder = train("ppo", f"{COUNTER} --capture-video --render")
    assert shown == [60, 120, 180]
    np.testing.assert_allclose(frames(folder).mean(axis=(1, 2, 3)), shown, atol=4)


def test_a_gif_shows_the_episode():
    train("ppo", f"{COUNTER} --capture-video --video-format gif --render-fps 10")
    pictures = imageio.mimread(next(Path("run").glob("videos/*.gif")))
    np.testing.assert_allclose([each[..., :3].mean() for each in pictures], [60, 120, 180], atol=4)


def test_a_policy_from_the_jax_walker_is_filmed_on_box2d(capsys):
    flags = "--env-id BipedalWalker-v3 --env-backend jax --total-timesteps 0"
    folder = train("ppo", f"{flags} --eval-max-episode-steps 10")
    assert run("ppo", f"--watch {folder} --eval-env-backend envpool --capture-video") == 0
    assert last_json(capsys)["env_backend"] == "envpool"
    video = frames(folder)
    assert len(video) == 10 and (video[0] != video[-1]).any()


def test_a_window_without_a_display_is_refused(monkeypatch, capsys):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER", "XDG_RUNTIME_DIR"):
        monkeypatch.delenv(name, raising=False)
    assert run("ppo", f"{COUNTER} --render") == 2
    assert "--capture-video" in capsys.readouterr().err


@pytest.fixture
def wandb():
    import wandb

    yield wandb
    wandb.teardown()


def test_wandb_gets_the_metrics_and_the_video_under_one_id_across_a_resume(wandb):
    folder = train("ppo", f"{COUNTER} --track --capture-video")
    assert run("ppo", f"--resume {folder} --total-timesteps 48") == 0
    logs = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{read(folder / 'config.json')['run_id']}.wandb"}
    content = b"".join(log.read_bytes() for log in logs)
    for text in ("ppo-tiny_envs:Counter-v0", "train/episode_return", "eval/return", "video-file"):
        assert text.encode() in content


@pytest.mark.parametrize(("fault", "status"), [(None, 0), ("raise", 1)])
def test_wandb_is_told_how_the_run_ended(wandb, fault, status, monkeypatch):
    def finish(run, exit_code):
        told.append(exit_code)
        real_finish(run, exit_code)

    told, real_finish = [], wandb.Run.finish
    monkeypatch.setattr(wandb.Run, "finish", lambda run, exit_code, **_: finish(run, exit_code))
    flags = f"{SMALL['ppo']} {COUNTER} --track {kwargs(fault=fault, fault_at=9)}"
    assert [run("ppo", flags)] == told == [status]


@pytest.mark.parametrize("call", ["init", "log"])
def test_a_wandb_outage_does_not_stop_training(wandb, call, monkeypatch, capsys):
    def unreachable(*arguments, **options):
        raise wandb.errors.CommError("no route to the server")

    monkeypatch.setattr(wandb if call == "init" else wandb.Run, call, unreachable)
    folder = train("ppo", f"{COUNTER} --track")
    assert "no route to the server" in capsys.readouterr().err
    assert metrics(folder)[-1]["eval/return"] == 3


def test_a_start_that_times_out_leaves_the_user_s_own_run_logging(wandb, monkeypatch):
    own = wandb.init(reinit="create_new")
    start = wandb.init

    def times_out_online(**options):
        if options["mode"] is None:
            raise wandb.errors.CommError("timed out")
        return start(**options)

    monkeypatch.setattr(wandb, "init", times_out_online)
    folder = train("ppo", f"{COUNTER} --track")
    own.log({"still here": 1})
    own.finish()
    assert b"still here" in next(Path("wandb").glob("offline-run-*/*.wandb")).read_bytes()
    assert list(folder.glob("wandb/offline-run-*/*.wandb"))
