"""Show the first evaluation environment in a window, or write it to a video file."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..errors import require
from .env_errors import wrap_env_errors
from .envpool_envs import envpool_frame_rate
from .identity import import_name

GIF_WIDTH = 300  # pixels, about
GIF_RATE = 25  # frames per second, at most


class Gif:
    """Collects pictures at a lower resolution and rate, and writes them when it is closed."""

    def __init__(self, path: Path, rate: float) -> None:
        self.path = path
        self.interval = math.ceil(rate / GIF_RATE)  # steps for each frame
        self.milliseconds = 1000 * self.interval / rate
        self.steps = 0
        self.frames: list[Any] = []
        self.to_image = import_name("PIL.Image:fromarray", "Install pillow.")

    def append_data(self, picture: np.ndarray) -> None:
        if self.steps % self.interval == 0:
            frame = self.to_image(picture).reduce(max(picture.shape[1] // GIF_WIDTH, 1))
            self.frames.append(frame.quantize(32))
        self.steps += 1

    def close(self) -> None:
        if self.frames:
            first, *others = self.frames
            first.save(self.path, append_images=others, duration=self.milliseconds, loop=0)


def open_video(path: Path, rate: float) -> Any:
    if path.suffix == ".gif":
        return Gif(path, rate)
    get_writer = import_name("imageio.v2:get_writer", "Install imageio[ffmpeg].")
    return get_writer(path, fps=rate, macro_block_size=2, ffmpeg_log_level="error")


class Window:
    """Shows pictures at real speed, until the user closes it."""

    def __init__(self, rate: float) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        self.pygame = import_name("pygame", "Install pygame-ce.")
        self.rate = rate
        self.clock = self.pygame.time.Clock()
        driver = None
        with contextlib.suppress(self.pygame.error):
            self.pygame.display.init()
            driver = self.pygame.display.get_driver()
        is_visible = driver not in ("offscreen", "dummy") or "SDL_VIDEODRIVER" in os.environ
        require(driver and is_visible, "--render needs a display. Use --capture-video instead.")

    def append_data(self, picture: np.ndarray) -> None:
        display = self.pygame.display
        if not display.get_init():
            return
        image = self.pygame.surfarray.make_surface(picture.swapaxes(0, 1))
        surface = display.get_surface() or display.set_mode(image.get_size())
        surface.blit(image, (0, 0))
        display.flip()
        self.clock.tick(self.rate)
        if any(event.type == self.pygame.QUIT for event in self.pygame.event.get()):
            self.close()

    def close(self) -> None:
        self.pygame.display.quit()


class Filmed:
    """An evaluation environment that draws each step of its first instance's episodes."""

    steps_per_call = 1

    def __init__(
        self, env: Any, path: Path | None, on_written: Callable[[], None] | None, longest: int
    ) -> None:
        self.env = env
        self.longest_episode = longest
        self.on_written = on_written
        flags = env.flags
        self.episodes_left = math.ceil(flags.eval_episodes / flags.num_envs)
        self.is_playing = False
        is_plain = not hasattr(env, "source")
        own_rate = envpool_frame_rate(flags.env_id) if is_plain else env.source.frame_rate
        rate = (flags.render_fps or own_rate) / flags.action_repeat
        self.outputs: list[Any] = [Window(rate)] if flags.render else []
        if flags.capture_video and path:
            path.parent.mkdir(exist_ok=True)
            self.outputs.append(open_video(path, rate))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def draw(self, state: Any) -> np.ndarray:
        refusal = "The environment cannot be drawn for a window or a video (MuJoCo needs EGL)"
        with wrap_env_errors(self.flags.env_id, "while a frame was drawn", refusal):
            if hasattr(self.env, "source"):
                simulator = getattr(state.simulator, "source", None)  # A match has none.
                return np.array(self.env.source.draw(simulator), np.uint8)
            return np.array(self.env.envs.render(env_ids=[0])[0], np.uint8)

    def reset(self, seed: int | None = None) -> Any:
        self.is_playing = self.episodes_left > 0
        return self.env.reset(seed)

    def show(self, state: Any) -> None:
        picture = self.draw(state)
        for output in self.outputs:
            output.append_data(picture)
        has_ended = bool(state.last.game_over[0])
        if has_ended or state.last.report["length"][0] >= self.longest_episode:
            self.episodes_left -= 1
            self.is_playing = has_ended and self.episodes_left > 0

    def compile_evaluation(self, play: Callable) -> Callable:
        compiled = self.env.compile_evaluation(play)

        def play_and_show(*inputs: Any) -> tuple:
            state, *others = jax.block_until_ready(compiled(*inputs))
            if self.is_playing:
                self.show(state)
            return state, *others

        return play_and_show

    def close(self) -> None:
        for output in self.outputs:
            output.close()
        self.env.close()
        if self.on_written and not self.episodes_left:
            self.on_written()
