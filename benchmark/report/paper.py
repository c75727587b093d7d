"""The report's tables as a paper wants them."""

from ..run_folder import Record
from .aggregate import TITLES, Comparison
from .conditions import Condition, measure_titles
from .estimates import Estimate
from .grouping import Group
from .latex import Number, PaperRow, to_latex
from .summary import final_return_of, finite, info_estimates, remarks_on_score, remarks_on_seeds


def as_number(estimate: Estimate, least_decimals: int) -> Number:
    centre, low, high = map(finite, estimate)
    return Number(centre, low, high, least_decimals)


def summary_tex(groups: list[Group], summaries: list[Record]) -> str:
    rows = []
    for group, summary in zip(groups, summaries, strict=True):
        scored = group.final_returns.size
        remarks = [
            f"{summary['statistic']} over seeds" if scored > 1 else "",
            summary["caveat"],
            group.source,
            f"{summary['seeds']} seeds were planned" if scored < summary["seeds"] else "",
            *remarks_on_seeds(summary),
            *remarks_on_score(group, summary),
        ]
        numbers = {"Final return": Number(*final_return_of(summary))}
        for key, interval in info_estimates(group.finished).items():
            if key.startswith("eval/"):
                numbers[key.removeprefix("eval/").replace("_", " ")] = Number(*interval, 2)
        if len(numbers) > 1 and scored > 1:
            remarks.append("logged values are means over seeds")
        row = PaperRow(
            names={"Environment": group.env_id, "Algorithm": group.title, "Seeds": str(scored)},
            numbers=numbers,
            remarks=list(filter(None, remarks)),
        )
        rows.append(row)
    return to_latex(rows, "The final policies' evaluation returns.")


def aggregate_tex(comparison: Comparison) -> str:
    rows = []
    for variant in comparison.variants:
        sources = sorted({group.source for group in variant.groups.values()} - {""})
        name = variant.label
        for source in sources:
            name = name.replace(f" ({source})", "")
        numbers = {TITLES[key]: as_number(each, 2) for key, each in variant.estimates.items()}
        rows.append(PaperRow({"Algorithm": name}, numbers, [*sources, *variant.notes()]))
    return to_latex(rows, "Normalised scores across environments.")


def conditions_tex(conditions: list[Condition]) -> str:
    titles = measure_titles(conditions)
    rows = []
    for condition in conditions:
        group = condition.group
        estimates = condition.estimates()
        row = PaperRow(
            names={
                "Environment": group.env_id,
                "Algorithm": group.title,
                "Condition": condition.name,
                "Seeds": str(condition.seeds),
            },
            numbers={
                title: as_number(estimates[key], 1 if "return" in key else 2)
                for key, title in titles.items()
                if key in estimates
            },
            remarks=list(filter(None, [group.source, *condition.notes()])),
        )
        rows.append(row)
    return to_latex(rows, "Means over seeds.")
