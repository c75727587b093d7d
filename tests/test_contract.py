"""The manual's REINFORCE, which knows only the written contract, on the unchanged runtime."""

import contextlib
import re
from pathlib import Path

import jax
import pytest
from gymnasium import spaces
from helpers import jitrl, last_json, metrics, read, run, summary
from jitrl.algos import ppo
from jitrl.script.module import import_script

MANUAL = Path(__file__).parent.parent / "docs" / "contract.md"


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


def test_a_tool_writes_a_run_that_the_file_then_plays(reinforce, capsys):
    flags = reinforce.resolve_flags(["--env-id", "CartPole-v1"])
    described = reinforce.SpaceMap(spaces.Box(-9, 9, (4,)), spaces.Discrete(2))
    agent = reinforce.init_agent(flags, described, jax.random.PRNGKey(0)).at[2:, 1].set(1)
    progress = reinforce.Progress(step=7)
    with contextlib.closing(reinforce.RunFolder("run")) as folder:
        folder.claim(resume=False)
        folder.write_config(flags)
        folder.save(f"step_{7:015d}", {"agent": agent}, progress)
        logger = reinforce.Logger(folder.path, 0)
        logger.log(progress, {"mine": 1})
        logger.close(0)
    assert metrics("run") == [{"step": 7, "time": 0, "mine": 1}]
    assert run(reinforce, "--watch run") == 0
    returns = [episode["return"] for episode in reinforce.evaluate(flags, agent)]
    assert last_json(capsys)["eval_returns"] == returns and min(returns) > 100  # It leans its way.
