"""Train several seeds with one program: the file's own, mapped over a leading axis of seeds.

    python -m jitrl.seeds.stacked SCRIPT SHARING ARGUMENTS_AS_JSON...

The file's own loop checks, logs, evaluates and saves each seed as it would alone.
"""

import functools
import json
import math
import operator
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..driver.hardware import usable_cores
from ..script.module import import_script


def is_typed_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key)


def stack(place: NamedSharding, *arrays: Any) -> jax.Array:
    """By way of the host, so that no device ever holds more than its share."""
    if is_typed_key(arrays[0]):
        words = stack(place, *map(jax.random.key_data, arrays))
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(arrays[0]))
    return jax.device_put(np.stack(arrays), place)


class StackedDispatcher:
    """The runtime's Dispatcher for many runs. Each device takes an equal share of them."""

    def __init__(self, module: ModuleType, program: Any, carries: list, replays: list) -> None:
        self.module = module
        self.runs = len(carries)
        devices = jax.devices()[: self.runs]
        self.size = len(devices) * math.ceil(self.runs / len(devices))  # with spare copies
        mesh = Mesh(np.array(devices), "seeds")
        by_seed = PartitionSpec("seeds")
        self.place = NamedSharding(mesh, by_seed)
        self.carry = self.stack_all(carries)
        self.replay = self.stack_all(replays)

        advance = jax.shard_map(
            jax.vmap(program.advance, in_axes=(0, 0, 0, None)),
            mesh=mesh,
            in_specs=(by_seed, by_seed, by_seed, PartitionSpec()),
            out_specs=by_seed,
            check_vma=False,
        )
        # Left to itself, XLA would hand an empty array back in a layout that it then refuses.
        options = module.options_for_loops()
        advance = jax.jit(
            advance, donate_argnums=1, out_shardings=self.place, compiler_options=options
        )
        shares = self.stack_all([np.ones(module.LONGEST_CALL, "float32")] * self.runs)
        self.advance = advance.lower(self.carry, self.replay, shares, 0).compile()

    def stack_all(self, trees: list) -> Any:
        """It empties the list, to free what is in it."""
        stacked = jax.tree.map(functools.partial(stack, self.place), *(trees * 2)[: self.size])
        trees.clear()
        return stacked

    def send(self, shares: np.ndarray, count: int) -> Any:
        self.carry, self.replay, observations, summaries = self.advance(
            self.carry, self.replay, self.stack_all(list(shares)), count
        )
        return self.module.CallResult(self.carry.learner, observations, summaries)

    def receive(self, sent: Any) -> list[Any]:
        fetched = jax.device_get(sent)
        return [jax.tree.map(operator.itemgetter(index), fetched) for index in range(self.runs)]

    def replay_of(self, index: int) -> Any:
        return jax.tree.map(operator.itemgetter(index), self.replay)


def main(script: str, sharing: str, *runs: str) -> int:
    module = import_script(Path(script))
    jax.config.update("jax_num_cpu_devices", min(len(usable_cores()), len(runs)))
    sound = []  # Each has a command and its flags. A damaged folder is one seed's own failure.
    for arguments in map(json.loads, runs):
        try:
            sound.append((arguments, module.resolve_flags(arguments)))
        except module.UsageError as error:
            print(f"failed: {error}", file=sys.stderr)
    if not sound:
        return 2

    def work(_: Any, launch_time: float, home: str) -> None:
        seeds = [flags for _, flags in sound]
        make_dispatcher = functools.partial(StackedDispatcher, module)
        module.train_seeds(seeds, launch_time, home, make_dispatcher, int(sharing))

    first_arguments, _ = sound[0]
    return module.main(first_arguments, module.LAUNCH_TIME, work) or int(len(sound) < len(runs))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
