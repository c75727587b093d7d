"""Compile a run's programs with XLA's CUDA compiler for a described H100, and count their kernels.

    python -m jitrl.gpu.compiling ppo --env-backend jax

It needs no card and no driver, only the packages that docs/gpu.md names. Nothing is run or tuned.
"""

import contextlib
import functools
import importlib.util
import json
import operator
import os
import re
import sys
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
from jitrl.errors import exit_status_of, require
from jitrl.script.module import as_our_errors, load_file

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 12 minor: 9 }
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000
}
"""
COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
OPERATION = re.compile(r" (while|call|conditional|fusion|custom-call|copy|sort)\(")
EXCHANGE = re.compile(r" all-(reduce|gather)(-start)?\(")  # between cards
CALLED = re.compile(r"(?:body|to_apply|branch_computations)=(\{.*?\}|[%\w.-]+)")
TURNS = re.compile(r'known_trip_count":\{"n":"(\d+)"')


def count_launches(program: str) -> dict[str, Any]:
    """Kernels in one pass, with each loop unrolled. A loop of unknown length counts once."""
    found = COMPUTATION.findall(program)
    bodies = {"ENTRY" if is_entry else name: body for is_entry, name, body in found}
    loops: list[tuple[int | None, int]] = []  # the turns of each, and its launches in a turn

    def launches_of_line(line: str) -> int:
        operation = OPERATION.search(line)
        called = CALLED.search(line)
        if not operation:
            return 0
        if not called or operation[1] not in ("while", "call", "conditional"):
            return 1
        each = max(map(launches_of, re.findall(r"[\w.-]+", called[1])))
        known = TURNS.search(line)
        turns = int(known[1]) if known else None
        if operation[1] == "while":
            loops.append((turns, each))
        return each * (turns or 1)

    def launches_of(name: str) -> int:
        return sum(map(launches_of_line, bodies[name].splitlines()))

    return {"launches": launches_of("ENTRY"), "loops": loops}


@contextlib.contextmanager
def described_gpus() -> Iterator[Any]:
    """Two cards. Meanwhile a file takes the presets and the code paths of a GPU."""
    compiler = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.cuda_nvcc")
    is_installed = compiler and importlib.util.find_spec("jax_cuda12_plugin")
    require(is_installed, "XLA's CUDA compiler is missing. docs/gpu.md says how to install it.")
    folder = next(iter(compiler.submodule_search_locations))  # type: ignore[union-attr, arg-type]
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={folder} --xla_gpu_autotune_level=0"
    os.environ |= dict(JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1", JAX_ENABLE_COMPILATION_CACHE="false")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A real card would stand in for the two described.
    import jax
    from jax._src.interpreters.mlir import ModuleContext
    from jax.experimental import topologies

    host = jax.devices()[0].client
    cards = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x2")
    find_backend = ModuleContext.get_backend

    def any_backend(context: Any, optional: bool = False) -> Any:
        """A callback is lowered with a live backend at hand, though only a TPU's is ever used."""
        return find_backend(context, True) if optional else host

    with (
        mock.patch.object(jax, "default_backend", lambda: "gpu"),
        mock.patch.object(ModuleContext, "get_backend", any_backend),
    ):
        yield cards.devices


def compile_for(places: Any, jitted: Any, *inputs: Any) -> dict[str, Any]:
    """`places` has a sharding for each part of the inputs, or one for all."""
    import jax

    def place(sharding: Any, part: Any) -> Any:
        return jax.tree.map(lambda shape: shape.update(sharding=sharding), part)

    shapes = jax.eval_shape(lambda *same: same, *inputs)
    lowered = jitted.lower(*jax.tree.map(place, places, shapes))
    lowered._lowering.compile_args["host_callbacks"] = []  # Only running would need them.
    program = lowered.compile().as_text()
    return count_launches(program) | {"exchanges": len(EXCHANGE.findall(program))}


def compile_iteration(module: ModuleType, env: Any, cards: list[Any]) -> dict[str, Any]:
    """Compile what a run on this backend calls for an iteration, as the plug-ins or the core do."""
    import jax
    from jitrl.plugins.backends import SOURCES
    from jitrl.plugins.devices import Layout
    from jitrl.plugins.iteration import Program, ShardedProgram, padded_plan, split_replay

    flags = env.flags
    learner = jax.eval_shape(partial(module.init_training, flags, env), 0)
    state = env.reset()
    one_card = jax.sharding.SingleDeviceSharding(cards[0])
    if not SOURCES[flags.env_backend].is_pure:
        return compile_halves(module, env, one_card, learner, state)
    program = Program(module, env)
    places: Any = one_card
    if flags.devices == len(cards):
        program = ShardedProgram(module, Layout(module, env, cards))
        places = program.layout.shardings(program.axes(state))
    inputs = (*split_replay(learner), state, padded_plan([]), 1)
    return compile_for(places, program.jitted(state), *inputs)


def compile_halves(module: ModuleType, env: Any, card: Any, learner: Any, state: Any) -> dict:
    """Have the file's own `compile_iteration` compile for a card, and add up its programs."""
    import jax

    counts = []
    learner = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), learner)

    def jit_for_card(function: Any, **options: Any) -> Any:
        def lower(*inputs: Any) -> Any:
            if jax.config.values["jax_default_device"] is None:  # or it acts on the CPU
                counts.append(compile_for(card, jax.jit(function, **options), *inputs))
            return mock.Mock(out_info=jax.eval_shape(function, *inputs))

        return mock.Mock(lower=lower)

    with mock.patch.object(module, "jit", jit_for_card):
        module.compile_iteration(env.flags, env, learner, state)
    return {
        key: functools.reduce(operator.add, (each[key] for each in counts)) for key in counts[0]
    }


def main(algorithm: str, *arguments: str) -> int:
    os.environ["JAX_NUM_CPU_DEVICES"] = "2"  # so that --devices 2 passes its check
    with described_gpus() as cards, as_our_errors(module := load_file(algorithm)):
        import jax

        flags = module.seams().resolve_flags(arguments)
        with contextlib.closing(module.make_env(flags, 0)) as env:
            iteration = compile_iteration(module, env, cards)
        with contextlib.closing(module.seams().make_evaluation_env(flags)) as env:
            agent = jax.eval_shape(partial(module.init_agent, flags, env), jax.random.PRNGKey(0))
            memory = module.fresh_memory(flags, env, env.flags.num_envs)
            play = jax.jit(partial(module.play_steps, env))
            one_card = jax.sharding.SingleDeviceSharding(cards[0])
            seeds = np.zeros(1, "int32")
            evaluation = compile_for(one_card, play, agent, env.reset(), memory, seeds)
    counts = {"num_envs": flags.num_envs, "iteration": iteration, "evaluation": evaluation}
    print(json.dumps(counts))
    return 0


if __name__ == "__main__":
    sys.exit(exit_status_of(lambda: main(*sys.argv[1:])))
