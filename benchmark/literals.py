"""An environment's arguments: as people type them, and as a run stores them in strict JSON."""

import ast
import contextlib
import json
import math
import os
import re
from typing import Any

import numpy as np

from .errors import require
from .files import Record

CONSTANTS = {"true": True, "false": False, "null": None}
INFINITY = r"(?i)((np|numpy|math|jnp)\.)?inf(inity)?|float\('inf(inity)?'\)"


class SpellOutConstants(ast.NodeTransformer):
    """Replace JSON's constants, and the usual ways to write infinity, with their values."""

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.Name | ast.Attribute | ast.Call):
            return self.generic_visit(node)
        text = ast.unparse(node)
        if re.fullmatch(INFINITY, text.replace("'-", "'")):
            return ast.Constant(-math.inf if "-" in text else math.inf)
        return ast.Constant(CONSTANTS[text]) if text in CONSTANTS else node


def evaluate_literal(source: str | ast.AST) -> Any:
    """Evaluate a Python literal, which may hold infinity. Raise ValueError at anything else."""
    try:
        tree = ast.parse(source.strip(), mode="eval") if isinstance(source, str) else source
        return ast.literal_eval(SpellOutConstants().visit(tree))
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError(str(error)) from error


def is_literal(value: Any) -> bool:
    with contextlib.suppress(ValueError):
        restored = evaluate_literal(repr(value))
        return type(restored) is type(value) and restored == value
    return False


def tag_array(array: np.ndarray) -> Record:
    """Serve as the `default` of json.dumps."""
    return {"__array__": array.tolist(), "dtype": array.dtype.str}


def to_stored(value: Any, where: str) -> Any:
    """Convert a value to the strict JSON from which `from_stored` gives it back."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return to_stored(tag_array(value), where)
    if type(value) is list:
        return [to_stored(part, f"{where}[{index}]") for index, part in enumerate(value)]
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: to_stored(part, f"{where}[{key!r}]") for key, part in value.items()}
    is_number = type(value) is float and math.isfinite(value)
    if is_number or value is None or type(value) in (str, int, bool):
        return value
    require(
        is_literal(value),
        f"{where} is {value!r:.80}, which a run cannot store. Give numbers other than NaN, text, "
        "arrays, or lists, tuples, sets and dicts of them.",
    )
    return {"__literal__": repr(value)}


def untag(entry: Record) -> Any:
    if "__array__" in entry:
        return np.array(entry["__array__"], entry["dtype"])
    if "__literal__" in entry:
        return evaluate_literal(entry["__literal__"])
    return entry


def from_stored(stored: Any) -> Any:
    """Make a new copy of the value that was stored."""
    return json.loads(json.dumps(stored), object_hook=untag)


def parse_arguments(text: str) -> Any:
    """Read JSON or a Python literal, into the form in which a run stores it."""
    try:
        value = json.loads(text)
    except ValueError:
        value = evaluate_literal(text)
    return to_stored(value, "An argument")
