"""The work of `jitrl export`: convert a policy, check the result against it, and write it."""

import contextlib
import dataclasses
import functools
import json
import logging
import operator
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime
from gymnasium import spaces

from ..errors import RunError, UsageError, require, warn
from ..run_folder import Record, read_json
from ..runtime.sharing import shareable
from ..script.module import as_our_errors
from .commands import DEFAULT_OPSET
from .graph import Input, assemble, build_graph, inputs_of, paths_in
from .playing import Policy, load_policy, member
from .stored import file_for
from .worker import serve, write_whole

TOLERANCE = 1e-5  # of the action's range
CHECKED_VECTORS = 257
CHECKED_IMAGES = 17
SIMULATED_COPIES = 4
METADATA_SETTINGS = ("env_id", "env_kwargs", "env_wrappers", "action_repeat", "actor_keys")

Feed = dict[str, np.ndarray]  # a batch for each of the graph's inputs


def features_like_training(policy: Policy, folder: Path, size: int) -> np.ndarray:
    """Far from what it has seen, a policy's actions are all saturated, and show no error."""
    random = np.random.default_rng(0)
    noise = random.normal(size=(size, *policy.mapping.observation_shape))
    recent = policy.module.recent_observations(folder)
    if recent is None:
        return noise
    return random.choice(recent, size) + 0.3 * recent.std(axis=0) * noise


def columns_of(space: Any) -> dict[tuple, slice]:
    """Where each leaf lies in the networks' vector, by its path."""
    columns = {}
    start = 0
    for path in paths_in(space):
        size = spaces.flatdim(functools.reduce(operator.getitem, path, space))
        columns[path] = slice(start, start + size)
        start += size
    return columns


def made_up_feed(policy: Policy, folder: Path, inputs: list[Input]) -> Feed:
    mapping = policy.mapping
    size = CHECKED_IMAGES if mapping.has_images else CHECKED_VECTORS
    features = None if mapping.has_images else features_like_training(policy, folder, size)
    columns = columns_of(policy.observation_space)
    feed = {}
    for each in inputs:
        space = each.space
        if features is not None and isinstance(space, spaces.Box):
            values = features[:, columns[each.path]] + each.origin
            values = values.reshape(size, *space.shape)
            if space.dtype.kind != "f":
                values = values.clip(space.low, space.high)
        else:
            space.seed(0)
            values = np.array([space.sample() for _ in range(size)])
        feed[each.name] = values.astype(space.dtype)
    return feed


def simulated_case(policy: Policy, folder: Path, inputs: list[Input]) -> tuple[Feed, np.ndarray]:
    """The environment's own first observations, and the actions that its run would take there."""
    module = policy.module
    flags = dataclasses.replace(policy.flags, num_envs=SIMULATED_COPIES, async_envs=False)
    module.require_trusted(folder, vars(flags), {})
    with contextlib.closing(module.Environment(flags, 0)) as env:
        observation = jax.device_get(env.first_observations())
        features = env.encode(observation, (env.num_envs,))
        actions = env.decode(np.asarray(module.exact_policy(flags, env)(policy.agent, features)))
    feed = {}
    for each in inputs:
        values = functools.reduce(member, each.path, observation)
        feed[each.name] = np.reshape(values, (-1, *each.space.shape)).astype(each.space.dtype)
    return feed, actions


def error_between(policy: Policy, actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest, as a share of each action's range, or of its size where it has no bounds."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return np.inf
    actual = actual.reshape(len(actual), -1).astype(float)
    expected = expected.reshape(len(expected), -1).astype(float)
    if policy.action_space.dtype.kind != "f":
        wrong = (actual != expected).any(axis=1).sum()  # Rounding can tip one choice that is level.
        return float(wrong > len(actual) // 100)
    mapping = policy.mapping
    low, high = np.where(mapping.bounded, np.array(policy.module.bounds(policy.action_space)), 0)
    span = np.where(
        mapping.bounded, high.astype(float) - low, 2 * abs(expected).max(axis=0).clip(1)
    )
    return float((abs(actual - expected) / np.where(span > 0, span, 1)).max())


def largest_error(policy: Policy, folder: Path, session: Any, inputs: list[Input]) -> float:
    made_up = made_up_feed(policy, folder, inputs)
    cases = []
    for rows in (slice(1), slice(2), slice(None)):
        feed = jax.tree.map(operator.itemgetter(rows), made_up)
        cases.append((feed, policy(assemble(policy, [feed[each.name] for each in inputs]))))
    try:
        with as_our_errors(policy.module):
            cases.append(simulated_case(policy, folder, inputs))
    except (UsageError, RunError) as error:
        warn(f"The graph is checked on made-up observations alone, with no simulator. {error}")
    errors = [
        error_between(policy, session.run(["actions"], feed)[0], want) for feed, want in cases
    ]
    return float(np.max(errors))


def metadata_of(policy: Policy, folder: Path) -> dict[str, str]:
    """Nothing in it is secret, or says where the run lies."""
    flags = policy.flags
    config = read_json(folder / "config.json")
    about: Record = {name: getattr(flags, name) for name in (*METADATA_SETTINGS, "checkpoint")}
    about |= {name: config.get(name) for name in ("algorithm", "run_id", "script_sha256")}
    about |= {"run": folder.resolve().name, "step": policy.trained_steps}
    if getattr(flags, "risk_range", None):
        about["risk_level"] = flags.level
    about = shareable(about)
    about["observation_space"] = policy.observation_space
    about["action_space"] = policy.action_space
    as_json = functools.partial(json.dumps, default=policy.module.describe_space)
    return {
        key: value if isinstance(value, str) else as_json(value) for key, value in about.items()
    }


def require_replaceable(out: Path, folder: Path) -> None:
    """Only an earlier export of the same run is."""
    if not out.exists():
        return
    about = {}
    with contextlib.suppress(Exception):  # Whatever else it is, it is not ours.
        model = onnx.load_model_from_string(out.read_bytes())
        about = {each.key: each.value for each in model.metadata_props}
    run_id = read_json(folder / "config.json").get("run_id")
    require(
        run_id and about.get("run_id") == run_id,
        f"{out} exists, and is no export of {folder}. Move it away, or give another --out.",
    )


def import_own_environment(folder: Path, settings: Record) -> None:
    """A run of the first release has its spaces only there."""
    module = file_for(folder, settings.get("script"))
    with as_our_errors(module):
        run = module.RunFolder(folder)
        if not run.read_spaces(run.read_flags()):
            module.resolve_flags(["--watch", str(folder)])


def export(folder: str, out: str, settings: Record, opset: int = DEFAULT_OPSET) -> int:
    run = Path(folder)
    newest = onnx.defs.onnx_opset_version()
    require(DEFAULT_OPSET <= opset <= newest, f"--opset is from {DEFAULT_OPSET} to {newest}.")
    require_replaceable(Path(out), run)
    import_own_environment(run, settings)
    policy = load_policy(run, **settings)
    inputs = inputs_of(policy)
    try:
        model = build_graph(policy, inputs, opset)
        onnx.helper.set_model_props(model, metadata_of(policy, run))
        content = model.SerializeToString()
        session = onnxruntime.InferenceSession(content)
    except Exception as error:
        raise RunError(f"jax2onnx cannot convert this policy: {error!r:.500}") from error
    worst = largest_error(policy, run, session, inputs)
    if not worst <= TOLERANCE:
        raise RunError(
            f"The ONNX graph differs from the policy by {worst:.2g} of the action's range, where "
            f"{TOLERANCE:g} is allowed. Nothing was written."
        )
    write_whole(Path(out), content)
    listing = ", ".join(f"{each.name} {each.space.dtype} {each.space.shape}" for each in inputs)
    print(f"Wrote {out}: batches of {listing} to actions, within {worst:.1g} of their range.")
    if policy.action_repeat > 1:
        print(f"Use each action for {policy.action_repeat} steps, as in training.")
    return 0


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # jax2onnx describes its every step.
    warnings.simplefilter("ignore")
    serve(export)
