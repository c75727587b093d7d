"""The flags of `jitrl tune`."""

import argparse
from pathlib import Path

from ..arguments import (
    add_machine_flags,
    choose_machines,
    count,
    duration,
    given_flags,
    require_extra,
)
from ..errors import require
from ..grid import Options
from ..suite import make_plan
from .space import read_space

MOST_TRIALS = 10_000


def add_tune_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--algorithm",
        "--algorithms",
        default="ppo",
        metavar="NAME",
        help="ours, or a script's path",
    )
    add("--env-ids", "--env-id", nargs="+", required=True, metavar="ID", help="one or more")
    add("--space", type=Path, metavar="FILE", help="TOML: a range or a list for each setting")
    add(
        "--search",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=VALUES",
        help="as LOW:HIGH, LOW:HIGH:log or A,B,C",
    )
    add("--time-budget", metavar="TIME", help="for each run of a trial")
    add("--total-timesteps", metavar="N", help="for each run of a trial")
    add("--trials", type=count, metavar="N", help="for the study")
    add("--study-budget", type=duration, metavar="TIME", help="after which no trial begins")
    add("--seeds", nargs="+", type=int, default=[1, 2, 3, 4, 5], metavar="N", help="fresh (1 to 5)")
    add("--out", type=Path, default=Path("runs/tune"), metavar="DIR", help="(runs/tune)")
    add_machine_flags(parser)


def tune(options: argparse.Namespace, other_flags: list[str]) -> int:
    space = read_space(options.space, options.search)
    require(options.trials or options.study_budget, "Give --trials, --study-budget or both.")
    require((options.trials or 0) <= MOST_TRIALS, f"--trials is at most {MOST_TRIALS:,}.")
    axes = dict(algorithms=[options.algorithm], env_ids=options.env_ids, seeds=options.seeds)
    plan = make_plan(None, axes, given_flags(options, other_flags))
    is_single = len(plan.experiments) == len(options.env_ids)
    require(is_single, "A flag has several values. To search them, write --search NAME=A,B,C.")
    for module in ("optuna", "tomli_w"):
        require_extra(module, "tune")
    from . import tuning
    from .search import Budget

    require(
        max(plan.seeds) < tuning.FIRST_TRIAL_SEED, "Seeds from 1000 are the trials'. Give lower."
    )
    budget = Budget(options.trials, options.study_budget)
    how = Options(options.out, False, options.hang_timeout)
    return tuning.tune(plan, space, budget, choose_machines(options), how)
