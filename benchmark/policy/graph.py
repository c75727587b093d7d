"""A policy as an ONNX graph. jax2onnx converts the file's own functions, in JAX's 32 bits. A few
nodes around them take and give the environment's own types."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
import jax2onnx
import numpy as np
import onnx
from gymnasium import spaces
from onnx import helper

from ..plugins.space_parts import named_leaves, parts, paths_in
from ..plugins.spaces import SpaceMap
from .playing import Policy

MASK_INPUT = "action_mask"
MEMORY_INPUT = "h_in"
MEMORY_OUTPUT = "h_out"


class Input(NamedTuple):
    name: str
    path: tuple | None  # of keys, in an observation. None for the mask and the memory.
    space: Any
    origin: np.ndarray  # which is taken off in 64 bits, before the networks see a value

    @property
    def inner_type(self) -> type:
        is_category = isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete)
        return np.int32 if is_category else np.float32


def action_outputs(policy: Policy) -> dict[str, Any]:
    """Name the space of each output: `actions`, or parts of that such as actions/gear."""
    return named_leaves(policy.action_space, policy.action_space, "actions")


def inputs_of(policy: Policy) -> list[Input]:
    """`obs`, or each key of a Dict by its name. Deeper parts are named as in a/b, or obs/0.

    The mask and the memory come last, where the policy needs them.
    """
    beside: dict[str, Any] = {}
    if policy.needs_mask:
        choices = int(policy.mapping.action_choices.sum())
        beside[MASK_INPUT] = spaces.Box(0, 1, (choices,), np.dtype(bool).type)
    if policy.memory_size:
        beside[MEMORY_INPUT] = spaces.Box(-np.inf, np.inf, (policy.memory_size,))
    seen = policy.seen_space
    start = [] if isinstance(seen, spaces.Dict) else ["obs"]
    inputs = []
    for path, part in zip(paths_in(seen), parts(seen, seen), strict=True):
        name = "/".join([*start, *map(str, path)])
        if name in (*action_outputs(policy), MEMORY_OUTPUT, *beside):  # Those names are taken.
            name = f"obs/{name}"
        origin = np.array(policy.flags.observation_origin.get(part.name, 0.0))
        inputs.append(Input(name, path, part.space, origin))
    return inputs + [Input(name, None, space, np.array(0.0)) for name, space in beside.items()]


def assemble(policy: Policy, inputs: list[Input], feed: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The arguments of `policy.step`, from a value for each input."""
    blank = policy.mapping.blank
    if policy.flags.actor_keys:
        blank = {key: blank[key] for key in policy.seen_space}
    leaves = [feed[each.name] for each in inputs if each.path is not None]
    return (
        jax.tree.unflatten(jax.tree.structure(blank), leaves),
        feed[MEMORY_INPUT] if policy.memory_size else None,
        feed[MASK_INPUT] if policy.needs_mask else None,
    )


def without_empty_arrays(traced: Any) -> Any:
    """A policy that sees only images joins them to an empty vector, which ONNX cannot shape."""
    jaxpr = traced.jaxpr
    needed = set(map(id, jaxpr.outvars))
    equations = []
    for equation in reversed(jaxpr.eqns):
        if equation.primitive.name == "concatenate":
            equation = equation.replace(invars=[each for each in equation.invars if each.aval.size])
        if needed & set(map(id, equation.outvars)):
            needed |= set(map(id, equation.invars))
            equations.append(equation)
    return traced.replace(jaxpr=jaxpr.replace(eqns=equations[::-1]))


def convert_core(policy: Policy, inputs: list[Input], opset: int) -> onnx.ModelProto:
    """From 32-bit leaves, already moved to their origins, to actions in 32 bits and any memory."""
    flags = dataclasses.replace(policy.flags, observation_origin={})
    mapping = SpaceMap(
        policy.observation_space,
        policy.action_space,
        flags,
        policy.mapping.mask_source,
        policy.module.Senses,
    )

    def play_one(*leaves: jax.Array) -> list[jax.Array]:
        feed = {each.name: leaf[None] for each, leaf in zip(inputs, leaves, strict=True)}
        seen, memory, mask = assemble(policy, inputs, feed)
        frame = mapping.encode(jax.tree.map(jnp.asarray, policy.whole_observation(seen, 1)), (1,))
        if mapping.mask_source:
            mask = mapping.find_mask(seen, {MASK_INPUT: mask}, (1,)) != 0
        chosen, memory = policy.stepper.step(policy.agent, frame, mask, memory)
        outputs = []
        for _, _, actions in parts(policy.action_space, mapping.decode(chosen)):
            outputs.append(actions[0].astype("float32" if actions.dtype.kind == "f" else "int32"))
        return outputs if memory is None else [*outputs, memory[0]]

    # Traced first and for one observation, so that the file's code may use len() and any library.
    shapes = [jax.ShapeDtypeStruct(each.space.shape, each.inner_type) for each in inputs]
    with jax.disable_jit(bool(policy.memory_size)):  # which unrolls a scan over the single step
        traced = without_empty_arrays(jax.make_jaxpr(play_one)(*shapes))

    def play(*leaves: jax.Array) -> list[jax.Array]:
        return jax.vmap(jax.extend.core.jaxpr_as_fun(traced))(*leaves)

    batches = [jax.ShapeDtypeStruct(("batch", *each.shape), each.dtype) for each in shapes]
    return jax2onnx.to_onnx(play, batches, model_name="policy", opset=opset)


def names_used_by(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    names = set()
    for node in nodes:
        names |= set(node.input)
        for attribute in node.attribute:
            names |= names_used_by(attribute.g.node)
    return names


def declare(name: str, space: Any) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(space.dtype)
    return helper.make_tensor_value_info(name, kind, ["batch", *map(int, space.shape)])


class GraphBuilder:
    """Each method adds to the graph, and returns the name of its result."""

    def __init__(self, weights: Iterable[onnx.TensorProto]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights = list(weights)

    def constant(self, name: str, values: np.ndarray) -> str:
        self.weights.append(onnx.numpy_helper.from_array(values, name))
        return name

    def apply(self, operation: str, arguments: list[str], name: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operation, arguments, [name], **attributes))
        return name

    def cast(self, source: str, name: str, dtype: Any) -> str:
        return self.apply(
            "Cast", [source], name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        )

    def take_input(self, given: Input, inner_name: str) -> str:
        name = given.name
        if given.origin.any():
            origin = self.constant(f"{name}:origin", given.origin.reshape(given.space.shape))
            wide = self.cast(name, f"{name}:wide", np.float64)
            name = self.apply("Sub", [wide, origin], f"{name}:near")
        return self.cast(name, inner_name, given.inner_type)

    def give_actions(self, actions: str, name: str, space: Any) -> str:
        if isinstance(space, spaces.Box) and space.dtype == np.float64:
            # float32 has rounded them past their bounds.
            low = self.constant(f"{name}:low", space.low)
            high = self.constant(f"{name}:high", space.high)
            actions = self.cast(actions, f"{name}:wide", np.float64)
            actions = self.apply("Max", [actions, low], f"{name}:above")
            actions = self.apply("Min", [actions, high], f"{name}:inside")
        return self.cast(actions, name, space.dtype)


def build_graph(policy: Policy, inputs: list[Input], opset: int) -> onnx.ModelProto:
    model = onnx.compose.add_prefix(convert_core(policy, inputs, opset), "policy:")
    core = model.graph
    builder = GraphBuilder(core.initializer)
    for given, inner in zip(inputs, core.input, strict=True):
        builder.take_input(given, inner.name)
    builder.nodes += core.node

    outputs = []
    for inner, (name, space) in zip(core.output, action_outputs(policy).items(), strict=False):
        outputs.append(declare(builder.give_actions(inner.name, name, space), space))
    if policy.memory_size:
        memory = builder.apply("Identity", [core.output[-1].name], MEMORY_OUTPUT)
        outputs.append(declare(memory, inputs[-1].space))
    used = names_used_by(builder.nodes)
    graph = helper.make_graph(
        builder.nodes,
        "policy",
        inputs=[declare(each.name, each.space) for each in inputs],
        outputs=outputs,
        initializer=[each for each in builder.weights if each.name in used],
    )
    model.graph.CopyFrom(graph)
    for node in model.graph.node:  # The converter may note where in the source each came from.
        del node.metadata_props[:]
        node.doc_string = ""
    # A runtime refuses a file that claims a newer format than it knows.
    model.ir_version = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    return model


def join_graphs(models: dict[Any, onnx.ModelProto]) -> onnx.ModelProto:
    """Put agents' graphs side by side, with names such as agent_0/obs, and their weights once."""
    joined = helper.make_graph([], "policy", inputs=[], outputs=[])
    first_names: dict[bytes, str] = {}  # of the weights, by their content
    for agent, model in models.items():
        graph = onnx.compose.add_prefix(model, f"{agent}/").graph
        for weight in graph.initializer:
            content = onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight))
            first = first_names.setdefault(content.SerializeToString(), weight.name)
            if first == weight.name:
                joined.initializer.append(weight)
            else:
                joined.node.append(helper.make_node("Identity", [first], [weight.name]))
        for value in (*graph.input, *graph.output):
            value.type.tensor_type.shape.dim[0].dim_param = f"{agent}/batch"
        joined.node.extend(graph.node)
        joined.input.extend(graph.input)
        joined.output.extend(graph.output)
    model.graph.CopyFrom(joined)
    return model
