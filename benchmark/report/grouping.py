"""Put together the runs that differ only in their seeds, and name each such group."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import UsageError, nearest_names, require
from .loading import StoredRun
from .tables import plain_text


@dataclasses.dataclass
class Group:
    env_id: str
    name: str
    source: str  # a remark on its simulator, if that is not the plain one
    details: list[str]  # how it differs from others of its name
    runs: list[StoredRun]
    variant: str = ""  # its label across environments
    style: int = 0  # the number of that variant, for its colour
    own_label: str = ""  # from --labels
    curves: dict[tuple, Any] = dataclasses.field(default_factory=dict)  # once computed

    @property
    def title(self) -> str:
        """Without the remark on its simulator."""
        return self.own_label or " ".join([self.name, *self.details])

    @property
    def label(self) -> str:
        remark = [f"({self.source})"] if self.source else []
        if self.own_label:
            return " ".join([self.own_label, *remark])
        return " ".join([self.name, *remark, *self.details])

    @property
    def finished(self) -> list[StoredRun]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def final_returns(self) -> np.ndarray:
        """Of the finished runs that were evaluated."""
        returns = [run.result.get("eval_return_mean") for run in self.finished]
        return np.array([value for value in returns if value is not None], float)


def describe_source(run: StoredRun) -> str:
    """A result from a JAX simulator is never shown as if it came from the original."""
    training, evaluation = run.backends
    if other := run.settings.get("eval_env_id"):
        return f"scored on {plain_text(other)}"
    if training != evaluation:
        return f"trained on {training}, scored on {evaluation}"
    return "JAX simulator" if training == "jax" else ""


def identity_of(run: StoredRun, key: str) -> str | None:
    return run.traits[key].identity if key in run.traits else None


def first_alike(run: StoredRun, runs: list[StoredRun]) -> StoredRun:
    """A run that has not started goes with the first that agrees with all that is known of it."""
    if run.config or run.status == "finished":
        return run
    known = {key: trait for key, trait in run.traits.items() if key != "--init_from"}
    started = (other for other in runs if other.config)
    return next((other for other in started if known.items() <= other.traits.items()), run)


def traits_that_differ(runs: list[StoredRun]) -> list[str]:
    """As few as tell these apart: another algorithm implies another script, and other flags."""
    keys = list(dict.fromkeys(key for run in runs for key in run.traits))
    values = {key: {identity_of(run, key) for run in runs} for key in keys}
    differing = [key for key in keys if len(values[key]) > 1]
    stated = [key for key in differing if len(values[key] - {None}) > 1 or " " in key]
    brief = [key for key in stated if key != "script" or "algorithm" not in stated]
    for candidates in (brief, stated):
        combinations = {tuple(identity_of(run, key) for key in candidates) for run in runs}
        if len(combinations) == len(runs):
            return candidates
    return differing


def describe_trait(run: StoredRun, key: str, among: list[StoredRun]) -> str:
    """Values that look alike, once their secrets and folders are hidden, get a number each."""
    traits = list(dict.fromkeys(other.traits[key] for other in among if key in other.traits))
    if key not in run.traits:
        return f"{traits[0].name}=None"
    own = run.traits[key]
    alike = [trait for trait in traits if trait.shown == own.shown]
    number = f"#{alike.index(own) + 1}" if len(alike) > 1 else ""
    return f"{own.name}={own.shown}{number}"


def split_by_traits(env_id: str, name: str, source: str, runs: list[StoredRun]) -> list[Group]:
    members = collections.defaultdict(list)
    examples = {}
    for run in runs:
        example = first_alike(run, runs)
        key = frozenset(example.traits.items())
        examples[key] = example
        members[key].append(run)
    differing = traits_that_differ(list(examples.values()))
    groups = []
    for key, example in examples.items():
        details = [describe_trait(example, each, list(examples.values())) for each in differing]
        groups.append(Group(env_id, name, source, details, members[key]))
    return sorted(groups, key=lambda group: group.label)


def name_variants(groups: list[Group]) -> None:
    """Across environments, a variant is one name, algorithm and script, with whatever presets."""

    def identity(group: Group) -> tuple[str, ...]:
        traits = group.runs[0].traits
        known = [traits[key] for key in ("algorithm", "script") if key in traits]
        return (group.label, *(f"{trait.name}={trait.shown}" for trait in known))

    identities = sorted({identity(group) for group in groups if group.runs[0].algorithm})
    started = {label for label, *_ in identities}
    identities += sorted({identity(group) for group in groups if group.label not in started})
    styles = {each: style for style, each in enumerate(identities)}
    namesakes = collections.defaultdict(list)
    for each in identities:
        namesakes[each[0]].append(each)
    for group in groups:
        own = identity(group) if identity(group) in styles else namesakes[group.label][0]
        group.style = styles[own]
        group.variant = " ".join(own) if len(namesakes[group.label]) > 1 else group.label


def read_label(wish: str, known: set[str]) -> tuple[str, str]:
    """NAME=TEXT, where both may have equals signs of their own."""
    for name in sorted(known, key=len, reverse=True):
        if wish.startswith(f"{name}=") and wish[len(name) + 1 :].strip():
            return name, plain_text(wish[len(name) + 1 :]).strip()
    nearest = nearest_names(wish.rpartition("=")[0] or wish, known)
    raise UsageError(f"--labels takes NAME=TEXT, and {wish!r} names no row. Nearest: {nearest}.")


def apply_labels(groups: list[Group], wishes: Sequence[str]) -> None:
    """A wish names a row in full, or all the rows of a name, which then keep their details."""
    known = {name for group in groups for name in (group.name, group.title, group.label)}
    texts = dict(read_label(wish, known) for wish in wishes)
    for group in groups:
        if whole := texts.get(group.label) or texts.get(group.title):
            group.own_label = whole
        else:
            group.name = texts.get(group.name, group.name)
    counts = collections.Counter((group.env_id, group.label) for group in groups)
    for (_, label), count in counts.items():
        require(count == 1 or not wishes, f"--labels gives two rows the name {label}.")


def group_runs(runs: list[StoredRun], labels: Sequence[str] = ()) -> list[Group]:
    named = collections.defaultdict(list)
    for run in runs:
        named[plain_text(run.settings["env_id"]), run.name, describe_source(run)].append(run)
    groups = [group for key in sorted(named) for group in split_by_traits(*key, named[key])]
    apply_labels(groups, labels)
    name_variants(groups)
    return groups
