"""ONNX files, played by onnxruntime. They need the export extra."""

import json
import pkgutil
import re
import resource
import subprocess
import sys
import zipfile
from pathlib import Path

import helpers
import jitrl
import numpy as np
import psutil
import pytest
from helpers import ROOT, first_evaluation_return, kwargs, read, train
from jitrl.algos import ppo

onnxruntime = pytest.importorskip("onnxruntime")
exporting = pytest.importorskip("jitrl.policy.export")


def exported(folder="run", **settings):
    assert exporting.export(str(folder), "policy.onnx", settings) == 0
    return onnxruntime.InferenceSession("policy.onnx")


def test_the_manual_s_lines_get_the_run_s_return_where_jax_cannot_be_imported():
    train("sac", "--env-id Pendulum-v1 --env-backend gymnasium --total-timesteps 320")
    assert helpers.jitrl("export run --out policy.onnx") == 0
    page = (ROOT / "docs" / "policies.md").read_text()
    (lines,) = re.findall(
        r"```python\n(import gymnasium\nimport onnxruntime.*?)```", page, re.DOTALL
    )
    lines = lines.replace("seed=0", f"seed={ppo.derive_seed(1, 0)}")
    program = f"import sys\nsys.modules['jax'] = sys.modules['jitrl'] = None\n{lines}"
    total = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert float(total) == pytest.approx(read("run/result.json")["eval_returns"][0], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "observations", "actions", "names"),
    [
        ("ppo", "nested", "multi_discrete", ["a", "b/0", "b/1"]),
        ("ppo", "image", "discrete", ["obs"]),
        ("ppo", "matrix", "binary", ["obs"]),
        ("dppo", "discrete", "unbounded", ["obs"]),
        ("dppo", "binary", "matrix", ["obs"]),
        ("sac", "ba", "lopsided", ["a", "b"]),
        ("dqn", "nested", "discrete", ["a", "b/0", "b/1"]),
        ("dqn", "image", "discrete", ["obs"]),
    ],
)
def test_every_kind_of_space(name, observations, actions, names):
    task = f"--env-id tiny_envs:Spaces-v0 {kwargs(observations=observations, actions=actions)}"
    policy = jitrl.load_policy(train(name, f"{task} --total-timesteps 64 --learning-rate 0.01"))
    session = exported()
    assert [each.name for each in session.get_inputs()] == names
    seen = [policy.observation_space.sample() for _ in range(5)]
    batches = map(np.array, zip(*map(ppo.jax.tree.leaves, seen), strict=True))
    (result,) = session.run(["actions"], dict(zip(names, batches, strict=True)))
    assert all(action in policy.action_space for action in result)
    np.testing.assert_allclose(result, [policy(each) for each in seen], atol=1e-5)


def test_a_dict_action_has_an_output_for_each_part():
    task = f"--env-id mixed_envs:Nested {kwargs(mask='dict')}"
    policy = jitrl.load_policy(train("ppo", f"{task} --total-timesteps 64 --learning-rate 0.01"))
    session = exported()
    names = [each.name for each in session.get_outputs()]
    assert names == ["actions/arm/0", "actions/arm/1", "actions/gears", "actions/wheel"]
    seen = np.float32([[0.3, -0.8]])
    mask = np.array([[0, 0, 1, 1, 1, 1, 1, 1, 1, 0, 0, 1, 0]], bool)
    outputs = session.run(None, {"obs": seen, "action_mask": mask})
    for found, expected in zip(outputs, ppo.jax.tree.leaves(policy(seen, mask)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)
    assert (outputs[3][0], outputs[2][0, 1]) == (1, 2)  # the only legal wheel and gear


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_grid_exports(name):
    train(name, "--env-id mixed_envs:Grid --total-timesteps 64")
    assert exported().get_inputs()[0].shape[1:] == [6, 7, 2]


def test_float64_keeps_its_precision():
    task = f"--env-id odd_envs:Signal-v0 {kwargs(values=[1e12, 1e12 + 1], dtype='float64')}"
    train("ppo", f"{task} --num-envs 8 --learning-rate 0.02 --total-timesteps 6400 --gamma 0")
    assert exported().run(None, {"obs": np.array([[1e12], [1e12 + 1]])})[0].tolist() == [0, 1]


def test_a_risk_level_the_actor_s_keys_and_the_metadata():
    flags = "--env-id odd_envs:Secret-v0 --actor-keys shown --risk-measure wang --risk-range -1 1"
    train("dppo", f"{flags} --total-timesteps 64 --action-repeat 2 --env-wrappers odd_envs:Doubled")
    session, seen = exported(risk_level=0.8), {"shown": np.float32([[1]])}
    expected = jitrl.load_policy("run", risk_level=0.8)(seen)
    assert session.run(None, seen)[0] == pytest.approx(expected, abs=1e-6)
    assert abs(expected - jitrl.load_policy("run")(seen)) > 1e-4
    about = session.get_modelmeta().custom_metadata_map
    assert (about["action_repeat"], about["env_wrappers"]) == ("2", '["odd_envs:Doubled"]')
    assert (about["run_id"], about["risk_level"]) == (read("run/config.json")["run_id"], "0.8")
    assert json.loads(about["action_space"])["high"] == ["1.0"]


@pytest.mark.parametrize("release", ["77a3e57", "1a26164"])
@pytest.mark.parametrize("folder", ["ppo", "dppo", "sac", "dict"])
def test_a_released_run_exports(folder, release):
    with zipfile.ZipFile(ROOT / "tests" / "released" / f"{release}.zip") as archive:
        archive.extractall()
    assert exported(folder).get_outputs()[0].name == "actions"


def test_a_graph_that_differs_is_not_written(monkeypatch):
    def spoiled(policy, *others):
        agent = policy.agent
        policy.agent = ppo.jax.tree.map(lambda array: 1.1 * array, agent)
        model, policy.agent = build(policy, *others), agent
        return model

    build = exporting.build_graph
    monkeypatch.setattr(exporting, "build_graph", spoiled)
    train("ppo", "--env-id Pendulum-v1 --total-timesteps 64")
    with pytest.raises(jitrl.RunError, match="differs from the policy"):
        exported()
    assert not Path("policy.onnx").exists()


def test_a_file_loads_in_older_runtimes_has_no_secret_and_replaces_only_its_own_kind():
    task = f"--env-id odd_envs:Noting-v0 {kwargs(api_key='FAKE')} --total-timesteps 0"
    exported(train("ppo", task, Path("run").absolute()))
    content = Path("policy.onnx").read_bytes()
    model = exporting.onnx.load("policy.onnx")
    assert ([each.version for each in model.opset_import], model.ir_version) == ([17], 8)
    assert b"api_key" in content and b"FAKE" not in content
    assert bytes(Path.cwd()) not in content and bytes(ROOT) not in content

    exported()
    with pytest.raises(jitrl.UsageError, match="is not an export of other"):
        exported(train("ppo", task, "other"))
    assert Path("policy.onnx").read_bytes() == content


def test_a_full_disk_or_a_signal_leaves_no_file_and_no_worker():
    def with_no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))

    train("ppo", "--env-id tiny_envs:Counter-v0 --total-timesteps 0")
    with helpers.started("-m", "jitrl", "export", "run", preexec_fn=with_no_room) as command:
        assert "File too large" in command.communicate()[0] and command.returncode == 1
    with helpers.started("-m", "jitrl", "export", "run") as command:
        helpers.wait_until(psutil.Process(command.pid).children, command)
        (worker,) = psutil.Process(command.pid).children()
        command.terminate()
        assert command.wait() == 143 and helpers.is_gone(worker)
    assert not list(Path().glob("policy*"))


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("ppo_recurrent", f"--env-id rich_envs:Gate {kwargs(parts=[3, 5])}"),
        ("dppo", f"--env-id rich_envs:Gate {kwargs(where='observation')} --actor-keys noise"),
        ("ppo", "--env-id rich_envs:Studio --actor-keys camera --frame-stack 2"),
        ("sac", "--env-id rich_envs:Studio --frame-stack 2"),
    ],
)
def test_masks_cameras_frames_and_memory_play_the_run_s_own_episode(name, flags):
    folder = train(name, f"{flags} --total-timesteps 64 --eval-episodes 1")
    assert exporting.export(folder, "policy.onnx", {}) == 0
    session = onnxruntime.InferenceSession("policy.onnx")
    shapes = {each.name: each.shape[1:] for each in session.get_inputs()}
    settings = read(folder / "config.json")["settings"]
    env = pkgutil.resolve_name(settings["env_id"])(**settings["env_kwargs"])
    given = {"h_in": np.zeros(shapes.get("h_in", 0), "float32")}

    def act(observation):
        given["action_mask"] = getattr(env, "mask", np.zeros(0)) > 0
        given.update(observation if isinstance(observation, dict) else {"obs": observation})
        action, *memory = session.run(None, {name: given[name][None] for name in shapes})
        given["h_in"] = memory and memory[0][0]
        return action[0]

    score = read(folder / "result.json")["eval_return_mean"]
    assert first_evaluation_return(env, act) == pytest.approx(score, abs=1e-5)
