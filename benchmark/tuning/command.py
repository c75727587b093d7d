"""The flags of `jitrl tune`."""

import argparse
import functools
from pathlib import Path

from ..arguments import count, duration, require_extra
from ..driver.command import add_machine_flags, choose_machines, flags_for_every_run
from ..driver.grid import Options
from ..driver.suite import make_plan
from ..errors import require
from ..script.check_flags import flag_type
from .space import FIRST_TRIAL_SEED, read_space

MOST_TRIALS = 10_000


def add_tune_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--algorithm", "--algorithms", default="ppo", metavar="NAME", help="ours, or a path")
    add("--env-ids", "--env-id", nargs="+", required=True, metavar="ID", help="one or more")
    add("--space", type=Path, metavar="FILE", help="TOML: a range or a list for each setting")
    add(
        "--search",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=VALUES",
        help="values to search, as LOW:HIGH, LOW:HIGH:log or A,B,C",
    )
    add("--time-budget", metavar="TIME", help="the budget of each run of a trial")
    add("--total-timesteps", metavar="N", help="the budget of each run of a trial")
    add("--trials", type=count, metavar="N", help="for the study")
    add(
        "--study-budget",
        type=duration,
        metavar="TIME",
        help="the time after which no new trial starts",
    )
    add("--seeds", nargs="+", type=int, default=[1, 2, 3, 4, 5], metavar="N", help="fresh (1 to 5)")
    add("--out", type=Path, default=Path("runs/tune"), metavar="DIR", help="(runs/tune)")
    add_machine_flags(parser)


def tune(options: argparse.Namespace, other_flags: list[str]) -> int:
    axes = {"algorithms": [options.algorithm], "env_ids": options.env_ids, "seeds": options.seeds}
    plan = make_plan(None, axes, flags_for_every_run(options, other_flags))
    ask_type = functools.partial(flag_type, plan.experiments[0].script)
    space = read_space(options.space, options.search, ask_type)
    require(options.trials or options.study_budget, "Give --trials, --study-budget or both.")
    require((options.trials or 0) <= MOST_TRIALS, f"--trials is at most {MOST_TRIALS:,}.")
    is_single = len(plan.experiments) == len(options.env_ids)
    require(is_single, "A flag has several values. To search them, write --search NAME=A,B,C.")
    require(
        max(plan.seeds) < FIRST_TRIAL_SEED, "Trials use the seeds from 1000. Give lower --seeds."
    )
    for module in ("optuna", "tomli_w"):
        require_extra(module, "tune")
    from . import tuning
    from .search import Budget

    how = Options(
        out=options.out,
        hang_timeout=options.hang_timeout,
        seeds_per_process=options.seeds_per_process,
    )
    budget = Budget(options.trials, options.study_budget)
    return tuning.tune(plan, space, budget, choose_machines(options), how)
