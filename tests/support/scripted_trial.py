"""Stands in for an algorithm file in a study. It does best at --rate 0.01 with --shape b."""

import argparse
import json
import math
import signal
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("--env-id", "--exp-name", "--run-dir", "--resume", "--wait-for"):
    parser.add_argument(flag)
parser.add_argument("--seed", type=int)
parser.add_argument("--total-timesteps", type=int, default=10)
parser.add_argument("--rate", type=float, default=1.0)
parser.add_argument("--shape", choices=["a", "b", "crash"], default="a")
parser.add_argument("--print-config", action="store_true")
flags = parser.parse_args()
if flags.print_config:
    print(json.dumps(vars(flags)))
    sys.exit()

signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
folder = Path(flags.resume or flags.run_dir)
folder.mkdir(exist_ok=True)
(folder / "config.json").write_text(json.dumps({"format": 1, "settings": vars(flags)}))
assert flags.shape != "crash"
score = (flags.shape == "b") - abs(math.log10(flags.rate) + 2)
score *= 1000 if flags.env_id == "Large" else 1
row = {"step": 4, "time": 1, "train/episode_return": score, "train/steps_per_second": flags.seed}
(folder / "metrics.jsonl").write_text(json.dumps(row) + "\n")
while flags.wait_for and flags.seed == 1007 and not Path(flags.wait_for).exists():
    time.sleep(0.05)
time.sleep(0.8 if score < -1.5 else 0)  # long enough to be pruned
(folder / "result.json").write_text(json.dumps({"status": "finished", "eval_return_mean": score}))
