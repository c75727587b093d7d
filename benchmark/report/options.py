"""What is asked of a report, beyond its runs."""

import dataclasses
from pathlib import Path

BANDS = ("interval", "deviation", "range", "seeds")


@dataclasses.dataclass(frozen=True)
class ReportOptions:
    targets: dict[str, float] = dataclasses.field(default_factory=dict)  # "" is any environment
    baseline: str | None = None
    reference: Path | None = None
    metrics: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()  # each as NAME=TEXT
    band: str | None = None  # by default, whichever suits the number of seeds
