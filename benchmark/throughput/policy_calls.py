"""Time calls of loaded policies beside Stable-Baselines3's, and print the rows as JSON.

python -m jitrl.throughput.policy_calls
"""

import functools
import importlib.util
import json
import statistics
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..files import Record
from ..policy.api import load_policy
from ..policy.training import train

TASK = "Pendulum-v1"
TURNS = 30  # of CALLS calls each, taken alternately
CALLS = 50
NETWORKS = [("ppo", 64), ("ppo", 256), ("sac", 256)]
BATCHES = {"1": (), "256": (256,)}


def peer_policy(algorithm: str, width: int) -> Any:
    if not importlib.util.find_spec("stable_baselines3"):
        return None
    import stable_baselines3
    import torch

    torch.set_num_threads(1)  # as its maintainers advise for small networks
    kind = getattr(stable_baselines3, algorithm.upper())
    model = kind("MlpPolicy", TASK, policy_kwargs={"net_arch": [width, width]})
    return functools.partial(model.predict, deterministic=True)


def microseconds_of(calls: list[Callable]) -> list[float]:
    turns = [[timeit.timeit(call, number=CALLS) for call in calls] for _ in range(TURNS)]
    return [1e6 * statistics.median(times) / CALLS for times in zip(*turns, strict=True)]


def measure() -> Iterator[Record]:
    for algorithm, width in NETWORKS:
        flags: Record = dict(total_timesteps=0, eval_episodes=0, hidden_sizes=[width, width])
        policy = load_policy(train(algorithm, env_id=TASK, **flags).folder)
        policies = list(filter(None, [policy, peer_policy(algorithm, width)]))
        for title, batch in BATCHES.items():
            observation = np.ones((*batch, 3), "float32")
            calls: list[Callable] = [functools.partial(each, observation) for each in policies]
            ours, *theirs = microseconds_of(calls)
            row = {"Algorithm": algorithm, "Layers": f"2 of {width}", "Batch": title}
            row["One call"] = f"{ours:.0f} us"
            for peer in theirs:
                row |= {"Stable-Baselines3": f"{peer:.0f} us", "Ratio": f"{peer / ours:.1f}x"}
            yield row


if __name__ == "__main__":
    print(json.dumps(list(measure())))
