"""The first environment's pictures, in a window or a video file."""

import contextlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from .environment import Environment
from .errors import require
from .flags import Flags
from .user_code import import_name
from .vocabulary import EnvState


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


class Screen:
    """Takes each picture to whichever of a window and a video the flags ask for."""

    def __init__(self, flags: Flags, env: Environment, video: Path | None) -> None:
        self.env = env
        self.outputs: list[Any] = []
        rate = (flags.render_fps or env.source.frame_rate) / flags.action_repeat
        if flags.render:
            self.outputs.append(Window(rate))
        if flags.capture_video and video:
            video.parent.mkdir(exist_ok=True)
            open_video = import_name("imageio.v2:get_writer", "Install imageio[ffmpeg].")
            writer = open_video(video, fps=rate, macro_block_size=2, ffmpeg_log_level="error")
            self.outputs.append(writer)

    def draw(self, state: EnvState) -> np.ndarray:
        refusal = "The environment cannot be drawn for a window or a video (MuJoCo needs EGL)"
        with self.env.blaming("while a frame was drawn", refusal):
            return np.array(self.env.source.draw(state.simulator.source), np.uint8)

    def show(self, state: EnvState) -> None:
        picture = self.draw(state)
        for output in self.outputs:
            output.append_data(picture)

    def close(self) -> None:
        for output in self.outputs:
            output.close()
