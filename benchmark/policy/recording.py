"""`jitrl evaluate --record`: keep an evaluation's transitions, in the format of --dataset."""

import io
from pathlib import Path
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from ..plugins.space_parts import CATEGORY_SPACES, bounds, from_leaves, named_leaves, parts
from ..plugins.spaces import SpaceMap, space_map_of
from .worker import write_whole


def decode_image(space: Any, images: np.ndarray, is_stretched: bool) -> np.ndarray:
    sides = np.sort(np.argsort(space.shape, kind="stable")[-2:])
    channels = np.delete(space.shape, sides)
    images = images.reshape(*images.shape[:3], *channels)
    images = np.moveaxis(images, (1, 2), tuple(sides + 1))
    if is_stretched:
        return np.round(space.low + images / 255 * np.maximum(space.high - space.low, 1))
    return images


def decode_categories(space: Any, one_hots: np.ndarray) -> np.ndarray:
    low, high = bounds(space)
    blocks = np.split(one_hots, np.cumsum(high - low + 1)[:-1], axis=1)
    return low + np.stack([block.argmax(axis=1) for block in blocks], axis=1)


def decode_observations(mapping: SpaceMap, frames: Any) -> Any:
    """Reverse `SpaceMap.encode`, for a batch."""
    vector, images = mapping.split(frames)
    images = list(images)
    leaves = []
    for name, space, _ in parts(mapping.observation_space, mapping.observation_space):
        if mapping.is_image(space):
            values = decode_image(space, images.pop(0), name in mapping.stretched_images)
        else:
            values, vector = np.split(vector, [spaces.flatdim(space)], axis=1)
        if isinstance(space, CATEGORY_SPACES):
            values = decode_categories(space, values)
        elif name in mapping.flags.observation_origin:
            values = values + np.array(mapping.flags.observation_origin[name])
        leaves.append(values.reshape(-1, *space.shape).astype(space.dtype))
    return from_leaves(mapping.observation_space, leaves)


class Recorded:
    """An evaluation environment that keeps each step, with the action that led to it as `info`."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.mapping = space_map_of(getattr(env, "env", env))  # It may be filmed too.
        self.pieces: list[Any] = []  # of steps, each (time, envs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def with_action(self, state: Any, action: Any) -> Any:
        return state._replace(last=state.last._replace(info=action.astype("float32")))

    def essentials(self, steps: Any) -> Any:
        """Keep only the newest frame, and of the report only the episode's length."""
        frames = self.env.newest_frame(steps.observation)
        return steps._replace(observation=frames, report=steps.report["length"])

    def reset(self, seed: int | None = None) -> Any:
        no_action = np.zeros((self.flags.num_envs, self.action_size))
        state = self.with_action(self.env.reset(seed), no_action)
        self.pieces.append(jax.tree.map(lambda row: row[None], self.essentials(state.last)))
        return state

    def step(self, state: Any, action: Any) -> Any:
        return self.with_action(self.env.step(state, action), action)

    def inspect(self, steps: Any) -> tuple:
        return self.env.inspect(steps), self.essentials(steps)

    def check(self, findings: tuple, when: str) -> None:
        own_findings, steps = findings
        self.env.check(own_findings, when)
        self.pieces.append(steps)

    def transitions(self, longest: int) -> tuple[Any, Any]:
        """Pick the steps before and after each action, in the episodes that were scored."""
        steps = jax.tree.map(lambda *pieces: np.concatenate(pieces), *self.pieces)
        steps = jax.tree.map(lambda rows: rows.swapaxes(0, 1), steps)  # (envs, time)
        lengths = steps.report
        is_cut = (lengths == longest) & ~steps.done
        is_played = steps.valid & (lengths <= longest)
        is_last = is_played & (steps.game_over | is_cut)

        players = np.arange(self.flags.eval_episodes) % self.flags.num_envs
        episodes_to_play = np.bincount(players)
        episodes_before = np.cumsum(is_last, axis=1) - is_last
        is_scored = episodes_before < episodes_to_play[:, None]
        envs, times = np.nonzero(is_played & is_scored)

        steps = steps._replace(truncated=steps.truncated | is_cut)
        before = jax.tree.map(lambda rows: rows[envs, times - 1], steps)
        return before, jax.tree.map(lambda rows: rows[envs, times], steps)

    def write(self, path: Path, longest: int) -> None:
        mapping = self.mapping
        before, after = self.transitions(longest)
        arrays = named_leaves(mapping.action_space, mapping.decode(after.info), "actions")
        arrays["rewards"] = after.reward
        arrays["terminations"] = after.terminated
        arrays["truncations"] = after.truncated
        arrays["action_repeat"] = self.flags.action_repeat
        for prefix, steps in {"": before, "next_": after}.items():
            seen = decode_observations(mapping, steps.observation)
            arrays |= named_leaves(mapping.observation_space, seen, f"{prefix}observations")
            if mapping.mask_source and not mapping.mask_key:
                arrays[f"{prefix}action_masks"] = steps.action_mask[:, mapping.possible]
        content = io.BytesIO()
        np.savez(content, **arrays)
        write_whole(path, content.getvalue())
        print(f"Wrote {len(after.reward):,} transitions to {path}.")
