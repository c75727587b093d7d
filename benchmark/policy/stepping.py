"""One step of a stored policy, with all that it carries between steps as a vector of float32."""

import math
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def choose_actions(
    module: ModuleType, mapping: Any, agent: Any, memory: Any, seen: Any, mask: Any, key: Any = None
) -> tuple[Array, Any]:
    """Call a file's policy, with a mask and a key only where there are any."""
    keys = [] if key is None else [key]
    masks = {} if mask is None else {"action_mask": mask}
    return module.policy_step(mapping.flags, mapping, agent, memory, seen, *keys, **masks)


class Carried(NamedTuple):
    has_begun: Any  # so that all zeros mean an episode's start, whatever the memory starts as
    frames: Any  # of --frame-stack, or None
    memory: Any  # of a recurrent policy, or None


class Stepper:
    """`size` is the length of that vector: 0 for a policy that needs only its observation."""

    def __init__(self, module: ModuleType, mapping: Any) -> None:
        self.module = module
        self.mapping = mapping
        shapes, self.structure = jax.tree.flatten(jax.eval_shape(lambda: self.at_the_start(1)))
        self.shapes = shapes
        self.widths = [math.prod(each.shape) for each in shapes]
        self.size = sum(self.widths) if len(shapes) > 1 else 0

    def at_the_start(self, size: int) -> Carried:
        mapping = self.mapping
        return Carried(
            has_begun=np.zeros(size, bool),
            frames=mapping.zeros((size,)) if mapping.frames > 1 else None,
            memory=self.module.fresh_memory(mapping.flags, mapping, size),
        )

    def pack(self, carried: Carried) -> Array:
        leaves = jax.tree.leaves(carried)
        return jnp.hstack(
            [leaf.reshape(len(leaf), -1).astype("float32") for leaf in leaves if leaf.size]
        )

    def unpack(self, vectors: Array) -> Carried:
        leaves = []
        start = 0
        for width, like in zip(self.widths, self.shapes, strict=True):
            columns = vectors[:, start : start + width]
            leaves.append(columns.reshape(len(vectors), *like.shape[1:]).astype(like.dtype))
            start += width
        return jax.tree.unflatten(self.structure, leaves)

    def step(
        self, agent: Any, frame: Any, mask: Array | None, vectors: Any, key: Array | None = None
    ) -> tuple[Array, Array | None]:
        """The networks' actions for a batch of encoded observations, and the next vectors."""
        module = self.module
        mapping = self.mapping
        if not self.size:
            return choose_actions(module, mapping, agent, None, frame, mask, key)
        has_begun, frames, memory = self.unpack(vectors)
        seen = mapping.add_frame(frames, frame, has_begun)
        memory = module.select(has_begun, memory, self.at_the_start(len(vectors)).memory)
        action, memory = choose_actions(module, mapping, agent, memory, seen, mask, key)
        frames = seen if mapping.frames > 1 else None
        return action, self.pack(Carried(jnp.ones_like(has_begun), frames, memory))
