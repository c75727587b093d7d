"""A policy as an ONNX graph. jax2onnx converts the file's own functions, in JAX's 32 bits. A few
nodes around them take and give the environment's own types."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.extend
import jax2onnx
import numpy as np
import onnx
from gymnasium import spaces
from onnx import helper

from .playing import Policy


class Input(NamedTuple):
    name: str
    space: Any
    columns: slice  # of the networks' vector
    origin: np.ndarray  # which is taken off in 64 bits, before the networks see a value

    @property
    def is_whole(self) -> bool:
        return self.space.dtype.kind != "f"


def inputs_of(policy: Policy) -> list[Input]:
    """`obs`, or each key of a Dict by its name. Deeper parts are named as in a/b, or obs/0."""

    def leaves(space: Any, path: list[str]) -> list[str]:
        if isinstance(space, spaces.Dict):
            return [name for key in sorted(space) for name in leaves(space[key], [*path, str(key)])]
        if isinstance(space, spaces.Tuple):
            path = path or ["obs"]
            return [name for i, part in enumerate(space) for name in leaves(part, [*path, str(i)])]
        return ["/".join(path) or "obs"]

    whole, seen = policy.observation_space, leaves(policy.seen_space, [])
    inputs, start = [], 0
    for name, (key, space, _) in zip(
        leaves(whole, []), policy.module.parts(whole, whole), strict=True
    ):
        columns = slice(start, start := start + spaces.flatdim(space))
        origin = np.array(policy.flags.observation_origin.get(key, 0.0))
        if name in seen:  # An input cannot have the output's name.
            inputs.append(
                Input("obs/actions" if name == "actions" else name, space, columns, origin)
            )
    return inputs


def inner_type(space: Any) -> type:
    return np.int32 if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else np.float32


def convert_core(policy: Policy, inputs: list[Input]) -> onnx.ModelProto:
    """From 32-bit leaves, already moved to their origins, to actions in 32 bits."""
    flags = dataclasses.replace(policy.flags, observation_origin={})
    mapping = policy.module.SpaceMap(policy.observation_space, policy.action_space, flags)

    def play_one(*leaves: jax.Array) -> jax.Array:
        whole = policy.whole_observation([leaf[None] for leaf in leaves], 1)
        features = mapping.encode(jax.tree.map(jax.numpy.asarray, whole), (1,))
        action = mapping.decode(policy.module.act(flags, mapping, policy.agent, features))[0]
        return action.astype("float32" if action.dtype.kind == "f" else "int32")

    # Traced first and for one observation, so that the file's code may use len() and any library.
    shapes = [jax.ShapeDtypeStruct(i.space.shape, inner_type(i.space)) for i in inputs]
    traced = jax.make_jaxpr(play_one)(*shapes)

    def play(*leaves: jax.Array) -> jax.Array:
        return jax.vmap(jax.extend.core.jaxpr_as_fun(traced))(*leaves)[0]

    batches = [jax.ShapeDtypeStruct(("batch", *each.shape), each.dtype) for each in shapes]
    return jax2onnx.to_onnx(play, batches, model_name="policy")


def names_used_by(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    inner = (names_used_by(each.g.node) for node in nodes for each in node.attribute)
    return {name for node in nodes for name in node.input}.union(*inner)


def build_graph(policy: Policy, inputs: list[Input]) -> onnx.ModelProto:
    model = onnx.compose.add_prefix(convert_core(policy, inputs), "policy:")
    graph, before = model.graph, []

    def declared(name: str, space: Any) -> onnx.ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(space.dtype)
        return helper.make_tensor_value_info(name, kind, ["batch", *map(int, space.shape)])

    def cast(source: str, target: str, dtype: Any) -> onnx.NodeProto:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_node("Cast", [source], [target], to=kind)

    def constant(name: str, values: np.ndarray) -> str:
        graph.initializer.append(onnx.numpy_helper.from_array(values, name))
        return name

    for each, inner in zip(inputs, graph.input, strict=True):
        name = each.name
        if each.origin.any():
            origin = constant(f"{name}:origin", each.origin.reshape(each.space.shape))
            before.append(cast(name, f"{name}:wide", np.float64))
            before.append(
                helper.make_node("Sub", [f"{name}:wide", origin], [name := f"{name}:near"])
            )
        before.append(cast(name, inner.name, inner_type(each.space)))

    space, result, after = policy.action_space, graph.output[0].name, []
    if (
        isinstance(space, spaces.Box) and space.dtype == np.float64
    ):  # float32 rounds past its bounds.
        after.append(cast(result, "actions:wide", np.float64))
        low, high = constant("actions:low", space.low), constant("actions:high", space.high)
        after.append(helper.make_node("Max", ["actions:wide", low], ["actions:above"]))
        after.append(helper.make_node("Min", ["actions:above", high], [result := "actions:inside"]))
    nodes = [*before, *graph.node, *after, cast(result, "actions", space.dtype)]
    ends = [declared(each.name, each.space) for each in inputs], [declared("actions", space)]
    used = names_used_by(nodes)
    weights = [each for each in graph.initializer if each.name in used]
    graph.CopyFrom(helper.make_graph(nodes, "policy", *ends, weights))
    return model
