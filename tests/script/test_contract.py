"""The manual's REINFORCE, which knows only the written contract, on the unchanged core."""

import re
from pathlib import Path

import pytest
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
    types = text[text.index("# ==== Types") : text.index("# ==== Algorithm")]
    Path("reinforce.py").write_text(header + types + example + text[text.index("# ==== Core") :])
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


def public_names(seams):
    return {name for name in dir(seams) if not name.startswith("_")}


def test_the_plug_ins_fill_every_seam_and_the_manual_names_each():
    seams = public_names(ppo.Seams)
    assert seams <= public_names(ppo.seams())
    assert seams <= set(re.findall(r"`(\w+)", MANUAL.read_text()))
