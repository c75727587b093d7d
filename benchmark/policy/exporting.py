"""The work of `jitrl export`: convert a policy, check the result against it, and write it."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from gymnasium import spaces

from ..errors import RunError
from ..run_folder import read_json, write_atomically
from .graph import Input, build_graph, inputs_of
from .playing import Policy, load_policy
from .worker import serve

TOLERANCE = 1e-5  # of the action's range
CHECKED, CHECKED_IMAGES = 257, 17  # observations


def recent_features(policy: Policy) -> np.ndarray | None:
    """What the networks saw last in training, which runs of the first release did not keep."""
    run = policy.module.RunFolder(policy.folder)
    return run.read_newest(run.checkpoints())[0].get("probe/observations")


def check_inputs(policy: Policy, inputs: list[Input]) -> list[np.ndarray]:
    """Observations like those of training: far from them, a policy's actions are all saturated."""
    random, size = np.random.default_rng(0), CHECKED_IMAGES if policy.map.has_images else CHECKED
    moments = getattr(policy.agent, "observation_moments", None)
    features = random.normal(size=(size, *policy.map.observation_shape))
    if (recent := recent_features(policy)) is not None and not policy.map.has_images:
        features = random.choice(recent, size) + 0.3 * recent.std(axis=0) * features
    elif moments is not None and not policy.map.has_images:
        features = np.asarray(moments.mean) + np.sqrt(moments.variance) * features
    batches = []
    for each in inputs:
        if isinstance(each.space, spaces.Box) and not policy.map.has_images:
            values = (features[:, each.columns] + each.origin).reshape(size, *each.space.shape)
            values = values.clip(each.space.low, each.space.high) if each.is_whole else values
        else:
            each.space.seed(0)
            values = np.array([each.space.sample() for _ in range(size)])
        batches.append(values.astype(each.space.dtype))
    return batches


def largest_error(policy: Policy, session: Any, inputs: list[Input], batches: list[Any]) -> float:
    """As a share of each action's range, or of its size where it has no bounds."""
    (actual,) = session.run(["actions"], {i.name: b for i, b in zip(inputs, batches, strict=True)})
    expected = policy(policy.whole_observation(batches, len(batches[0])))
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return np.inf
    actual, expected = (each.reshape(len(each), -1).astype(float) for each in (actual, expected))
    if policy.action_space.dtype.kind != "f":  # type: ignore[union-attr]
        wrong = (actual != expected).any(axis=1).sum()  # Rounding can tip one choice that is level.
        return float(wrong > len(actual) // 100)
    span = policy.map.high.astype(float) - np.where(policy.map.bounded, policy.map.low, 0)
    span = np.where(policy.map.bounded, span, 2 * np.maximum(abs(expected).max(axis=0), 1))
    return float((abs(actual - expected) / np.where(span > 0, span, 1)).max())


def describe(policy: Policy) -> dict[str, Any]:
    flags, config = policy.flags, read_json(policy.folder / "config.json")
    about: dict[str, Any] = {
        "observation_space": policy.observation_space,
        "action_space": policy.action_space,
    }
    names = ("env_id", "env_kwargs", "env_wrappers", "action_repeat", "actor_keys", "checkpoint")
    about |= {name: getattr(flags, name) for name in names}
    about |= {name: config.get(name) for name in ("algorithm", "run_id", "script_sha256")}
    about |= {"risk_level": flags.level} if getattr(flags, "risk_range", None) else {}
    return about | {"run": str(policy.folder), "step": policy.step}


def export(folder: str, out: str, settings: dict[str, Any]) -> int:
    policy = load_policy(folder, **settings)
    inputs = inputs_of(policy)
    try:
        model = build_graph(policy, inputs)
        metadata = {
            key: value
            if isinstance(value, str)
            else json.dumps(value, default=policy.module.describe_space)
            for key, value in describe(policy).items()
        }
        onnx.helper.set_model_props(model, metadata)
        session = onnxruntime.InferenceSession(content := model.SerializeToString())
    except Exception as error:
        raise RunError(f"jax2onnx cannot convert this policy: {error!r:.500}") from error
    batches = check_inputs(policy, inputs)
    sizes = (1, 2, len(batches[0]))
    worst = np.max(
        [largest_error(policy, session, inputs, [b[:n] for b in batches]) for n in sizes]
    )
    if not worst <= TOLERANCE:
        raise RunError(
            f"The ONNX graph differs from the policy by {worst:.2g} of the action's range, where "
            f"{TOLERANCE:g} is allowed. Nothing was written."
        )
    write_atomically(Path(out), content)
    listing = ", ".join(f"{each.name} {each.space.dtype} {each.space.shape}" for each in inputs)
    print(f"Wrote {out}: batches of {listing} to actions, within {worst:.1g} of their range.")
    if policy.action_repeat > 1:
        print(f"Use each action for {policy.action_repeat} steps, as in training.")
    return 0


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # jax2onnx describes its every step.
    warnings.simplefilter("ignore")
    serve(export)
