"""Time a run on a JAX environment beside its bare iteration, in turns, to see what the loop costs.

python tools/time_iteration.py ALGORITHM [FLAG...]
"""

import contextlib
import io
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

import jax
from jitrl.run_folder import read_metrics
from jitrl.script.module import load_file

SECONDS, TURNS = 4, 9


def bare_timer(module: ModuleType, arguments: list[str]) -> Callable[[], float]:
    """The file's `iterate` alone, with nothing checked, logged or saved."""
    flags, key = module.seams().resolve_flags(arguments), jax.random.PRNGKey(0)
    env = module.make_env(flags, 0)
    start = jax.jit(
        lambda: module.init_learner(flags, env, module.init_agent(flags, env, key), key)
    )
    iterate = jax.jit(partial(module.iterate, flags, env), donate_argnums=0)
    carry = [start(), env.reset()]

    def rate() -> float:
        started, taken = time.monotonic(), 0
        while time.monotonic() < started + SECONDS:
            *carry[:], steps, _ = jax.block_until_ready(iterate(*carry, 0.5))
            taken += steps.valid.size
        return taken / (time.monotonic() - started)

    for _ in range(3):  # It compiles, again once weak types have settled, and passes any warm-up.
        rate()
    return rate


def run_rate(module: ModuleType, arguments: list[str], steps: int) -> float:
    """Over the middle half of a run, with a checkpoint in every two seconds."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        own = f"--total-timesteps {steps} --checkpoint-every-seconds 2 --eval-episodes 0"
        module.main([*arguments, *own.split(), "--run-dir", folder])
        rows = read_metrics(Path(folder))
    first, last = rows[len(rows) // 4], rows[3 * len(rows) // 4]
    return (last["step"] - first["step"]) / (last["time"] - first["time"])


def main(algorithm: str, *flags: str) -> None:
    module = load_file(algorithm)
    # The bare iteration has one device. A run on several would seem to cost less than nothing.
    arguments = ["--env-backend", "jax", *flags, "--devices", "1"]
    bare_rate = bare_timer(module, arguments)
    ratios = []
    for _ in range(TURNS):
        bare = bare_rate()
        ratios.append(run_rate(module, arguments, int(2 * SECONDS * bare)) / bare)
        print(f"bare {bare:,.0f} steps/s, run {ratios[-1] * bare:,.0f}: {ratios[-1]:.2f}")
    print(f"median ratio {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
