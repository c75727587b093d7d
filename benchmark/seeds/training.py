"""Train several seeds with one program: the file's own, mapped over a leading axis of seeds.

    python -m jitrl.seeds.training SCRIPT ARGUMENTS_AS_JSON...

Each seed keeps its own `Training`, which checks, logs, evaluates and saves as it would alone.
"""

import contextlib
import json
import math
import operator
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ..hardware import usable_cores
from ..script.module import import_script


class Seeds:
    def __init__(self, module: ModuleType, runs: list[Any]) -> None:
        self.module, self.jax, self.runs = module, module.jax, runs
        self.active = [index for index, run in enumerate(runs) if run.spent() < 1]
        self.failures: dict[int, Exception] = {}

    def compile(self, carries: list[Any]) -> None:
        """On a CPU each core takes an equal share of the seeds, filled up with spare copies."""
        jax, np, started = self.jax, self.module.np, time.monotonic()
        devices = jax.devices()[: len(carries) if jax.default_backend() == "cpu" else 1]
        self.size = len(devices) * math.ceil(len(carries) / len(devices))
        carries = (carries * 2)[: self.size]
        mesh = jax.sharding.Mesh(devices, "seeds")
        each, shared = jax.sharding.PartitionSpec("seeds"), jax.sharding.PartitionSpec()
        self.place = jax.sharding.NamedSharding(mesh, each)
        self.carry = jax.tree.map(
            lambda *parts: jax.device_put(np.stack(parts), self.place), *carries
        )
        advance = jax.vmap(self.runs[0].program.advance, (0, 0, 0, 0, 0, None))
        layout = dict(in_specs=(*[each] * 5, shared), out_specs=each, check_vma=False)
        advance = jax.shard_map(advance, mesh=mesh, **layout)
        # Left to itself, XLA would hand an empty array back in a layout that it then refuses.
        advance = jax.jit(advance, donate_argnums=1, out_shardings=self.place)
        self.advance = advance.lower(*self.carry, self.padded({}), 0).compile()
        for run in self.runs:
            run.ticked = time.monotonic()
            run.progress.compile_seconds += run.ticked - started
            run.start = run.ticked - run.launch

    def padded(self, plans: dict[int, list[float]]) -> Any:
        shares = self.module.np.ones((self.size, self.module.LONGEST_CALL), "float32")
        for index, plan in plans.items():
            shares[index, : len(plan)] = plan
        return self.jax.device_put(shares, self.place)

    @contextlib.contextmanager
    def alone(self, index: int) -> Iterator[Any]:
        """One seed's run. If that fails, it leaves, and the others go on."""
        try:
            yield self.runs[index]
        except (self.module.RunError, self.module.UsageError) as error:
            self.failures[index] = error
            self.active.remove(index)

    def take(self, results: Any, count: int) -> None:
        results = self.jax.device_get(results)
        for index in list(self.active):
            with self.alone(index) as run:
                run.take(*self.jax.tree.map(operator.itemgetter(index), results), count)

    def attend(self) -> None:
        """While no call is under way. A seed that has reached its end is saved at once."""
        waited = -sum(run.progress.eval_seconds for run in self.runs)
        clocks = {index: self.runs[index].ticked for index in self.active}
        for index in list(self.active):
            with self.alone(index) as run:
                has_ended = run.spent() >= 1 or bool(self.module.STOP_SIGNALS)
                if has_ended or time.monotonic() + 1 >= run.next_save:
                    run.replay = self.jax.tree.map(operator.itemgetter(index), self.carry[1])
                    run.save()
                    run.replay = {}
                if has_ended:
                    self.active.remove(index)
                else:
                    run.evaluate_if_due()
        waited += sum(run.progress.eval_seconds for run in self.runs)
        for index, ticked in clocks.items():  # Every seed's rate leaves out all evaluations.
            self.runs[index].ticked = ticked + waited

    def spend_budgets(self) -> None:
        pending: Any = None
        while self.active:
            plans = {i: self.runs[i].plan(pending[1] if pending else 0) for i in self.active}
            earlier, pending = pending, None
            if count := min(map(len, plans.values())):
                self.carry, *results = self.advance(*self.carry, self.padded(plans), count)
                pending = (self.carry[0], *results), count
            if earlier:
                self.take(*earlier)
            if not pending:
                self.attend()

    def conclude(self, run: Any, error: Exception | None) -> None:
        try:
            with run.concluding():
                if error:
                    raise error
        except (self.module.RunError, self.module.UsageError) as failure:
            self.module.say(f"failed: {run.folder.name}: {failure}", sys.stderr)
            self.failures[self.runs.index(run)] = failure


def open_run(module: ModuleType, program: Any, flags: Any, folder: Any, size: int) -> Any:
    """The run, and what its first call starts from. The device keeps nothing of it."""
    program.env.source.seed = folder.fresh_seed(flags)
    run = module.Training(program, flags, folder, module.LAUNCH_TIME)
    folder.write_json("config.json", folder.read_config() | {"seeds_in_process": size})
    carry, run.replay = module.jax.device_get(run.first_carry()), {}
    return run, carry


def train_together(module: ModuleType, commands: list[list[str]], home: str) -> None:
    from ..script.quick_flags import QuickFlags

    everyone = list(map(QuickFlags(module).resolve, commands))
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(contextlib.closing(module.Environment(everyone[0], 0)))
        module.try_out(everyone[0], env)
        program, runs, carries = module.Program(everyone[0], env), [], []
        for flags in everyone:
            folder = module.RunFolder(flags.resume or flags.run_dir, home)
            stack.callback(folder.close)
            try:
                run, carry = open_run(module, program, flags, folder, len(everyone))
            except module.UsageError as error:  # such as a damaged folder, which is this seed's own
                module.say(f"failed: {folder.name}: {error}", sys.stderr)
            else:
                runs.append(run)
                carries.append(carry)
        seeds = Seeds(module, runs)
        if seeds.active:
            seeds.compile(carries)
            carries.clear()
            seeds.spend_budgets()
        for index, run in enumerate(runs):
            seeds.conclude(run, seeds.failures.get(index))
    if failed := len(seeds.failures) + len(everyone) - len(runs):
        raise module.RunError(f"{failed} of {len(everyone)} seeds did not finish.")


def main(script: str, *runs: str) -> int:
    module, commands = import_script(Path(script)), [json.loads(run) for run in runs]
    module.jax.config.update("jax_num_cpu_devices", min(len(usable_cores()), len(commands)))

    def work(flags: Any, launch_time: float, home: str) -> None:
        train_together(module, commands, home)

    return module.main(commands[0], module.LAUNCH_TIME, work)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
