"""The manual's REINFORCE, which knows only the written contract, on the unchanged runtime."""

import ast
import re
from pathlib import Path

import pytest
from gymnasium import spaces
from helpers import ROOT, jitrl, last_json, metrics, read, run, summary
from jitrl.algos import ppo
from jitrl.script.module import import_script

pytestmark = pytest.mark.slow

MANUAL = ROOT / "docs" / "contract.md"


@pytest.fixture
def reinforce():
    text = Path(ppo.__file__).read_text()
    (example,) = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    header = text[: text.index("ALGORITHM =")]
    vocabulary = text[text.index("# ==== Vocabulary") : text.index("# ==== Algorithm")]
    Path("reinforce.py").write_text(header + vocabulary + example + text[text.index("# Runtime") :])
    return import_script(Path("reinforce.py").absolute())


def test_it_learns_resumes_and_is_watched(reinforce, capsys):
    assert run(reinforce, "--env-id CartPole-v1 --total-timesteps 40960 --run-dir run") == 0
    assert run(reinforce, "--resume run --total-timesteps 163840") == 0
    returns = [row["train/episode_return"] for row in metrics("run")]
    assert returns[0] < 30 and returns[-1] > 150
    assert run(reinforce, "--watch run") == 0
    assert last_json(capsys)["eval_returns"] == read("run/result.json")["eval_returns"]
    assert run(reinforce, "--env-id Pendulum-v1") == run(reinforce, "--num-steps 1") == 2


def test_it_is_benchmarked_and_timed(reinforce):
    task = "--algorithms reinforce.py --env-backend jax"
    assert jitrl(f"run {task} --env-ids tiny_envs:TwoRoads --total-timesteps 4096 --out grid") == 0
    assert [(row["algorithm"], row["finished"]) for row in summary()] == [
        ("reinforce (JAX simulator)", "1")
    ]
    timing = "--num-envs 4 --repeats 1 --duration 0.2 --out timed"
    assert jitrl(f"throughput {task} --env-id tiny_envs:TwoRoads {timing}") == 0
    assert read("timed/throughput.json")["rows"][0]["training_steps_per_second"] > 0


def test_a_tool_plays_a_stored_run_by_the_documented_names(reinforce):
    assert run(reinforce, "--env-id CartPole-v1 --total-timesteps 4096 --run-dir run") == 0
    flags = reinforce.resolve_flags(["--watch", "run"])
    described = reinforce.SpaceMap(spaces.Box(-9, 9, (4,)), spaces.Discrete(2))
    agent, progress = reinforce.load_agent(Path("run"), flags, described)
    returns = [episode["return"] for episode in reinforce.evaluate(flags, agent)]
    assert (progress.step, returns) == (4096, read("run/result.json")["eval_returns"])


def test_the_tools_use_only_the_names_that_the_contract_offers():
    offered = set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", MANUAL.read_text()))))
    for path in (ROOT / "benchmark").rglob("*.py"):
        if "runtime" not in path.parts:
            for node in ast.walk(ast.parse(path.read_text())):
                is_of_a_file = isinstance(node, ast.Attribute) and ast.unparse(node.value) in (
                    "module",
                    "self.module",
                    "policy.module",
                    "run.module",
                    "trial.module",
                )
                if is_of_a_file and node.attr in vars(ppo) and not node.attr.startswith("__"):
                    assert node.attr in offered, f"{path} uses {node.attr}"
