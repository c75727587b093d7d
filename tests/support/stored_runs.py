"""Run folders with chosen numbers in them, for reports."""

import json
from pathlib import Path


def store(folder, final, name="ppo", slope=10.0, config=None, result=None, **settings):
    """A run whose returns rise by `slope` a second. No `final` leaves it unfinished."""
    folder = Path("grid", folder)
    folder.mkdir(parents=True)
    settings = dict(env_id="Task-v0", exp_name=name, seed=folder.name) | settings
    (folder / "config.json").write_text(json.dumps(dict(config or {}, format=1, settings=settings)))
    with (folder / "metrics.jsonl").open("w") as file:
        for second in range(1, 11):
            row = {"train/episode_return": slope * second, "train/steps_per_second": 500}
            row["eval/return"] = slope * second
            print(json.dumps(row | {"step": 500 * second, "time": second}), file=file)
        file.write('{"step": 55')
    if final is not None:
        result = {"status": "finished", "eval_return_mean": final} | (result or {})
        (folder / "result.json").write_text(json.dumps(result))
