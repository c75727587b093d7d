"""The work of `jitrl export`: convert a policy, check the result against it, and write it."""

import contextlib
import functools
import json
import logging
import warnings
from pathlib import Path

import onnx
import onnxruntime

from ..errors import RunError, require
from ..plugins.stored_spaces import describe_space, read_spaces
from ..run_folder import Record, read_json
from ..script.module import as_our_errors
from ..secrets import shareable
from .api import load_policy
from .checking import largest_error
from .command import DEFAULT_OPSET
from .graph import MASK_INPUT, MEMORY_INPUT, MEMORY_OUTPUT, build_graph, inputs_of, join_graphs
from .playing import Policy
from .stored import file_for
from .teams import TeamPolicy
from .worker import serve, write_whole

TOLERANCE = 1e-5  # of the action's range
EVERY_AGENT = "Feed every agent, and any that is absent with zeros. --agent exports one alone."
METADATA_SETTINGS = (
    "env_id",
    "env_kwargs",
    "env_wrappers",
    "action_repeat",
    "actor_keys",
    "frame_stack",
)


def feeding_advice(policy: Policy) -> list[str]:
    if isinstance(policy, TeamPolicy):
        each = [line for member in policy.policies.values() for line in feeding_advice(member)]
        return [EVERY_AGENT, *dict.fromkeys(each)]
    advice = []
    if policy.action_repeat > 1:
        advice.append(policy.repeat_advice)
    if policy.needs_mask:
        source = policy.mapping.mask_source
        advice.append(f"{MASK_INPUT} is true for each legal action, as in {source}.")
    if policy.memory_size:
        advice.append(
            f"{MEMORY_INPUT} is all zeros at an episode's start, and then the last {MEMORY_OUTPUT}."
        )
    if policy.frame_stack > 1:
        advice.append(f"Give single observations: it keeps the last {policy.frame_stack} itself.")
    return advice


def metadata_of(policy: Policy, folder: Path) -> dict[str, str]:
    """Nothing in it is secret, or says where the run lies."""
    flags = policy.flags
    config = read_json(folder / "config.json")
    about: Record = {name: getattr(flags, name) for name in (*METADATA_SETTINGS, "checkpoint")}
    about |= {name: config.get(name) for name in ("algorithm", "run_id", "script_sha256")}
    about |= {"run": folder.resolve().name, "step": policy.trained_steps}
    if getattr(flags, "risk_range", None):
        about["risk_level"] = flags.level
    about["usage"] = " ".join(feeding_advice(policy))
    about = shareable(about)
    about["observation_space"] = policy.observation_space
    about["action_space"] = policy.action_space
    as_json = functools.partial(json.dumps, default=describe_space)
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
        f"{out} exists, and is not an export of {folder}. Move it away, or give another --out.",
    )


def import_own_environment(folder: Path, settings: Record) -> None:
    """A run of the first release has its spaces only there."""
    module = file_for(folder, settings.get("script"))
    with as_our_errors(module):
        if not read_spaces(module, folder, module.read_flags(folder)):
            module.seams().resolve_flags(["--watch", str(folder)])


def convert(policy: Policy, run: Path, opset: int) -> tuple[onnx.ModelProto, float]:
    """Convert the policy of one agent. Also return its largest error, which is small."""
    inputs = inputs_of(policy)
    try:
        model = build_graph(policy, inputs, opset)
        session = onnxruntime.InferenceSession(model.SerializeToString())
    except Exception as error:
        raise RunError(f"jax2onnx cannot convert this policy: {error!r:.500}") from error
    worst = largest_error(policy, run, session, inputs)
    if not worst <= TOLERANCE:
        raise RunError(
            f"The ONNX graph differs from the policy by {worst:.2g} of the action's range, where "
            f"{TOLERANCE:g} is allowed. Nothing was written."
        )
    return model, worst


def choose_agent(policy: Policy, agent: str) -> Policy:
    names = {str(name): name for name in getattr(policy, "policies", {})}
    require(agent in names, f"--agent {agent} is not one of the run's agents, {list(names)}.")
    assert isinstance(policy, TeamPolicy)
    return policy.policy_of(names[agent])


def describe_value(value: onnx.ValueInfoProto) -> str:
    tensor = value.type.tensor_type
    shape = tuple(side.dim_value for side in tensor.shape.dim[1:])
    return f"{value.name} {onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)} {shape}"


def export(
    folder: str, out: str, settings: Record, opset: int = DEFAULT_OPSET, agent: str | None = None
) -> int:
    run = Path(folder)
    newest = onnx.defs.onnx_opset_version()
    require(DEFAULT_OPSET <= opset <= newest, f"--opset is from {DEFAULT_OPSET} to {newest}.")
    require_replaceable(Path(out), run)
    import_own_environment(run, settings)
    policy = load_policy(run, **settings)
    policy = policy if agent is None else choose_agent(policy, agent)
    if isinstance(policy, TeamPolicy):
        converted = {name: convert(each, run, opset) for name, each in policy.policies.items()}
        model = join_graphs({name: graph for name, (graph, _) in converted.items()})
        worst = max(error for _, error in converted.values())
    else:
        model, worst = convert(policy, run, opset)
    onnx.helper.set_model_props(model, metadata_of(policy, run))
    write_whole(Path(out), model.SerializeToString())
    listing = ", ".join(map(describe_value, model.graph.input))
    outputs = ", ".join(each.name for each in model.graph.output)
    print(f"Wrote {out}: batches of {listing} to {outputs}, within {worst:.1g} of their range.")
    for sentence in feeding_advice(policy):
        print(sentence)
    return 0


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # jax2onnx describes its every step.
    warnings.simplefilter("ignore")
    serve(export)
