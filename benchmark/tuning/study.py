"""What Optuna decides: the next settings to try, and which trials to give up.

The study's record is one JSON file. Optuna's own is built from that for each decision, because a
score across environments changes as better and worse returns are seen.
"""

import dataclasses
import json
import statistics
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from ..driver.flag_values import to_arguments
from ..errors import require
from ..run_folder import Record, read_json, write_json
from ..secrets import shareable
from .space import Range, Space

MILESTONES = (0.3, 0.5, 0.7)  # shares of a trial's budget, at which it may be pruned
RANDOM_TRIALS = 6  # before the sampler learns from results
UNPRUNED_TRIALS = 3
MOST_DRAWS = 200  # in search of a point that has not been tried

optuna.logging.set_verbosity(optuna.logging.ERROR)


@dataclasses.dataclass
class Trial:
    number: int
    point: Record  # a number for a range, and an index for a choice
    status: str = "running"  # finished, pruned or failed
    returns: dict[str, float] = dataclasses.field(default_factory=dict)  # final, by environment
    milestones: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # in training


def distribution(dimension: Range | list[Any]) -> Any:
    if isinstance(dimension, list):
        return CategoricalDistribution(range(len(dimension)))
    if isinstance(dimension.low, int) and isinstance(dimension.high, int):
        return IntDistribution(dimension.low, dimension.high, dimension.log)
    return FloatDistribution(dimension.low, dimension.high, dimension.log)


def from_zero_to_one(returns: list[float]) -> list[float]:
    span = max(returns) - min(returns) or 1
    return [(each - min(returns)) / span for each in returns]


def require_same_terms(path: Path, stored: Record, terms: Record) -> None:
    for name, wanted in terms.items():
        had = stored[name]
        is_same = had == wanted
        if name == "flags":  # One value may be written alone, or as a list.
            is_same = sorted(to_arguments(had)) == sorted(to_arguments(wanted))
        require(
            is_same,
            f"The study in {path.parent} has the {name} {json.dumps(shareable(had))}. Give that "
            "again, or another --out.",
        )


class Study:
    def __init__(self, path: Path, space: Space, env_ids: list[str], terms: Record) -> None:
        """`terms` is all else that must stay the same when the study is continued."""
        self.path = path
        self.backup = path.with_suffix(".backup")
        self.space = space
        self.env_ids = env_ids
        terms = terms | {"space": space, "env_ids": env_ids}
        self.terms = json.loads(json.dumps(terms, default=vars))
        stored = read_json(path) or read_json(self.backup)
        require(
            stored or not path.exists(), f"{path} is damaged. Restore it, or give another --out."
        )
        if stored:
            known = {name: self.terms[name] for name in self.terms.keys() & stored["terms"].keys()}
            require_same_terms(path, stored["terms"], known)
        self.trials = [Trial(**each) for each in stored.get("trials", [])]
        self.seconds: float = stored.get("seconds", 0.0)

    def save(self) -> None:
        trials = [vars(trial) for trial in self.trials]
        record = {"terms": self.terms, "seconds": self.seconds, "trials": trials}
        for path in (self.path, self.backup):
            write_json(path, record, is_durable=False)

    def flags(self, trial: Trial) -> Record:
        flags = {}
        for name, dimension in self.space.items():
            chosen = trial.point[name]
            flags[name] = dimension[chosen] if isinstance(dimension, list) else chosen
        return flags

    def with_status(self, status: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.status == status]

    def scores(self) -> dict[int, float]:
        """Of finished trials. On several environments, returns count from the least seen (0) to the
        greatest (1), so that no environment's unit decides."""
        finished = self.with_status("finished")
        columns = [[trial.returns[env_id] for trial in finished] for env_id in self.env_ids]
        if len(columns) > 1 and finished:
            columns = [from_zero_to_one(column) for column in columns]
        means = map(statistics.fmean, zip(*columns, strict=True))
        return {trial.number: mean for trial, mean in zip(finished, means, strict=True)}

    def best(self) -> Trial | None:
        scores = self.scores()
        return self.trials[max(scores, key=scores.__getitem__)] if scores else None

    def ask(self) -> Trial:
        """A pruned or failed trial counts as worse than any that finished, and so for now does one
        that is running. No point is tried again while another is left."""
        distributions = {name: distribution(each) for name, each in self.space.items()}
        number = len(self.trials)
        scores = self.scores()
        worst = min(scores.values(), default=0) - 1
        has_results = number - len(self.with_status("running")) >= RANDOM_TRIALS
        at_random = optuna.samplers.RandomSampler(seed=number)
        guided = optuna.samplers.TPESampler(n_startup_trials=0, seed=number)
        study = optuna.create_study(
            direction="maximize", sampler=guided if has_results else at_random
        )
        for trial in self.trials:
            value = scores.get(trial.number, worst)
            study.add_trial(
                create_trial(params=trial.point, distributions=distributions, value=value)
            )

        tried = [trial.point for trial in self.trials]
        first = study.ask(distributions).params
        study.sampler = at_random
        others = (study.ask(distributions).params for _ in range(MOST_DRAWS))
        untried = (other for other in others if other not in tried)
        point = first if first not in tried else next(untried, first)
        self.trials.append(Trial(number, point))
        self.save()
        return self.trials[-1]

    def is_poor(self, trial: Trial, env_id: str) -> bool:
        """Below the finished trials' median at its last milestone. Each of several environments can
        end a trial, so there it takes the lowest quarter."""
        study = optuna.create_study(direction="maximize")
        for other in self.with_status("finished"):
            values = dict(enumerate(other.milestones.get(env_id, [])))
            study.add_trial(create_trial(value=0, intermediate_values=values))
        reached = trial.milestones[env_id]
        last = {len(reached) - 1: reached[-1]}
        running = create_trial(state=TrialState.RUNNING, intermediate_values=last)
        kept = 50 if len(self.env_ids) == 1 else 75
        return optuna.pruners.PercentilePruner(kept, UNPRUNED_TRIALS).prune(study, running)
