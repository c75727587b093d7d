"""Measured rates as a table and as a plot."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ..report.tables import Rows


def readable_row(row: dict[str, Any]) -> dict[str, str]:
    def show(key: str, layout: str, unit: float = 1) -> str:
        return "" if row.get(key) is None else layout.format(row[key] / unit)

    on_device = show("peak_device_bytes", ", {:.2f} GB on the device", 1e9)
    advice = ""
    if row.get("cpu_steps_per_second", 0) > row.get("training_steps_per_second", 0):
        advice = show("cpu_steps_per_second", "; the CPU is faster, at {:,.0f} with --device cpu")
    return {
        "Algorithm": row["algorithm"],
        "Envs": f"{row['num_envs']:,}",
        "Simulator steps/s": show("simulator_steps_per_second", "{:,.0f}"),
        "Training steps/s": show("training_steps_per_second", "{:,.0f}"),
        "Ratio": show("ratio", "{:.0%}"),
        "Compile": show("compile_seconds", "{:.1f} s"),
        "Peak memory": show("peak_memory_bytes", "{:.2f} GB", 1e9) + on_device,
        "Limit": f"failed, {row['error']}" if "error" in row else row["limit"] + advice,
    }


def plot(rows: Rows, title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="environments", ylabel="steps per second", yscale="log")
    names = list(dict.fromkeys(row["algorithm"] for row in rows))
    for name in names:
        own = [row for row in rows if row["algorithm"] == name]
        sizes = [row["num_envs"] for row in own]
        if name == names[0]:
            bare = [row["simulator_steps_per_second"] for row in own]
            axes.plot(sizes, bare, "o--", color="grey", label="simulator alone")
        rates = [row["training_steps_per_second"] for row in own]
        axes.plot(sizes, rates, "o-", label=" " + name.replace("$", r"\$"))
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_title(title, fontsize=10, parse_math=False, wrap=True)
    axes.grid(alpha=0.25, which="both")
    axes.legend()
    figure.savefig(path, dpi=120)
