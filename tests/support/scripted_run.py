"""Stands in for an algorithm file where a test needs a run that crashes, hangs or waits."""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("--env-id", "--exp-name", "--run-dir", "--resume", "--wait-for"):
    parser.add_argument(flag)
for flag in ("--seed", "--score", "--time-budget"):
    parser.add_argument(flag, type=int, default=0)
for flag in ("--print-config", "--track"):
    parser.add_argument(flag, action="store_true")
flags = parser.parse_args()
if flags.print_config:
    print(json.dumps(vars(flags)))
    sys.exit()

folder = Path(flags.resume or flags.run_dir)
folder.mkdir(exist_ok=bool(flags.resume))


def finish(status, code):
    result = {"status": status, "eval_return_mean": flags.score + flags.seed}
    (folder / "result.json").write_text(json.dumps(result))
    sys.exit(code)


signal.signal(signal.SIGTERM, lambda *_: finish("interrupted", 143))
(folder / "config.json").write_text(json.dumps({"format": 1, "settings": vars(flags)}))
variables = {key: os.environ[key] for key in os.environ if key.startswith(("WANDB", "XLA", "CUDA"))}
start = dict(pid=os.getpid(), cores=sorted(os.sched_getaffinity(0)), resumed=bool(flags.resume))
with (folder / "starts.jsonl").open("a") as starts:
    print(json.dumps(start | variables), file=starts)

if flags.env_id == "crash":
    raise RuntimeError("the wheels came off")
while flags.env_id == "hang" or (flags.wait_for and not Path(flags.wait_for).exists()):
    time.sleep(0.05)
finish("finished", 0)
