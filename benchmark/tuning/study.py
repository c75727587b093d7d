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

from ..errors import require
from ..run_folder import read_json, write_atomically
from .space import Range, Space

MILESTONES = (0.3, 0.5, 0.7)  # shares of a trial's budget, at which it may be pruned
RANDOM_TRIALS = 6  # before the sampler learns from results
UNPRUNED_TRIALS = 3

optuna.logging.set_verbosity(optuna.logging.ERROR)


@dataclasses.dataclass
class Trial:
    number: int
    point: dict[str, Any]  # a number for a range, and an index for a choice
    status: str = "running"  # finished, pruned or failed
    returns: dict[str, float] = dataclasses.field(default_factory=dict)  # final, by environment
    milestones: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # in training


def distribution(each: Range | list[Any]) -> Any:
    if isinstance(each, list):
        return CategoricalDistribution(range(len(each)))
    if isinstance(each.low, int) and isinstance(each.high, int):
        return IntDistribution(each.low, each.high, each.log)
    return FloatDistribution(each.low, each.high, each.log)


class Study:
    def __init__(self, path: Path, space: Space, env_ids: list[str], terms: dict[str, Any]) -> None:
        """`terms` is all else that must stay the same when the study is continued."""
        self.path, self.space, self.env_ids = path, space, env_ids
        terms = terms | {"space": space, "env_ids": env_ids}
        self.terms = json.loads(json.dumps(terms, default=vars))
        stored = read_json(path)
        require(
            stored or not path.exists(), f"{path} is damaged. Restore it, or give another --out."
        )
        for name in (
            name for name in terms if stored and stored["terms"][name] != self.terms[name]
        ):
            had = f"The study in {path.parent} has the {name} {json.dumps(stored['terms'][name])}."
            require(False, f"{had} Give that again, or another --out.")
        self.trials = [Trial(**each) for each in stored.get("trials", [])]
        self.seconds: float = stored.get("seconds", 0.0)

    def save(self) -> None:
        record = dict(terms=self.terms, seconds=self.seconds, trials=list(map(vars, self.trials)))
        write_atomically(self.path, json.dumps(record, indent=2).encode())

    def flags(self, trial: Trial) -> dict[str, Any]:
        return {
            name: each[trial.point[name]] if isinstance(each, list) else trial.point[name]
            for name, each in self.space.items()
        }

    def scores(self) -> dict[int, float]:
        """Of finished trials. On several environments, returns count from the least seen (0) to the
        greatest (1), so that no environment's unit decides."""
        finished = [trial for trial in self.trials if trial.status == "finished"]
        columns = [[trial.returns[env_id] for trial in finished] for env_id in self.env_ids]
        if len(columns) > 1 and finished:
            columns = [[(x - min(c)) / (max(c) - min(c) or 1) for x in c] for c in columns]
        means = map(statistics.fmean, zip(*columns, strict=True))
        return {trial.number: mean for trial, mean in zip(finished, means, strict=True)}

    def best(self) -> Trial | None:
        scores = self.scores()
        return self.trials[max(scores, key=scores.__getitem__)] if scores else None

    def ask(self) -> Trial:
        """A pruned or failed trial counts as worse than any that finished."""
        distributions = {name: distribution(each) for name, each in self.space.items()}
        number, scores = len(self.trials), self.scores()
        sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=number)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        worst = min(scores.values(), default=0) - 1
        for trial in (trial for trial in self.trials if trial.status != "running"):
            value = scores.get(trial.number, worst)
            study.add_trial(
                create_trial(params=trial.point, distributions=distributions, value=value)
            )
        self.trials.append(Trial(number, study.ask(distributions).params))
        self.save()
        return self.trials[-1]

    def is_poor(self, trial: Trial, env_id: str) -> bool:
        """Below the finished trials' median at its last milestone. Each of several environments can
        end a trial, so there it takes the lowest quarter."""
        study = optuna.create_study(direction="maximize")
        for other in (other for other in self.trials if other.status == "finished"):
            values = dict(enumerate(other.milestones.get(env_id, [])))
            study.add_trial(create_trial(value=0, intermediate_values=values))
        values = dict(list(enumerate(trial.milestones[env_id]))[-1:])
        running = create_trial(state=TrialState.RUNNING, intermediate_values=values)
        kept = 50 if len(self.env_ids) == 1 else 75
        return optuna.pruners.PercentilePruner(kept, UNPRUNED_TRIALS).prune(study, running)
