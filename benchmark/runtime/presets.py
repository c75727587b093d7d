"""Which of a file's presets apply to a run."""

from __future__ import annotations

import contextlib
import dataclasses

import jax

from .algorithm import PRESETS
from .environment import Environment
from .errors import RunError, UsageError
from .files import Record
from .flags import Flags
from .sources.finding import SOURCES

TRAIT_WORDS = {"images", "goals", "coarse"}
COARSE_RATE = 20  # steps in a real second, or fewer


def traits_of(flags: Flags, known_words: set[str]) -> set[str]:
    """What only the environment itself can tell. It is opened only if a preset depends on it."""
    open_questions = [set(name.split()) - known_words for name in PRESETS]
    is_asked = any(words and words <= TRAIT_WORDS for words in open_questions)
    if not is_asked or flags.resume or flags.watch:
        return set()
    one_copy = dataclasses.replace(flags, num_envs=1, async_envs=False, frame_stack=1)
    try:
        with contextlib.closing(Environment(one_copy, seed=0)) as env:
            traits = {
                "images": bool(env.image_shapes),
                "goals": env.has_goals,
                "coarse": env.source.frame_rate <= COARSE_RATE,
            }
    except (UsageError, RunError):  # The run will open it too, and say what is wrong.
        return set()
    return {word for word, is_there in traits.items() if is_there}


def preset_for(flags: Flags) -> Record:
    source = SOURCES[flags.env_backend]
    words = {flags.env_id, *source.family_of(flags.env_id), source.name, jax.default_backend()}
    words |= traits_of(flags, words)
    preset = {"total_timesteps": 1_000_000} | source.defaults_of(flags.env_id)
    for name, values in PRESETS.items():
        if set(name.split()) <= words:
            preset |= values
    return preset
