"""The helper process of check_flags.py: it puts each question to its script, and prints a reply.

python -m jitrl.script.answering QUESTIONS_AS_JSON_FILE
"""

import collections.abc
import contextlib
import dataclasses
import functools
import io
import json
import os
import sys
import threading
import traceback
import typing
from pathlib import Path
from types import ModuleType, NoneType, UnionType
from typing import Any, NamedTuple

from ..errors import RunError, UsageError
from ..files import Record
from .module import CORE_VERSION, as_our_errors, home_of, import_script

TASK = ("env_id", "env_backend", "env_kwargs", "env_wrappers", "actor_keys")
EVALUATION = ("eval_env_id", "eval_env_backend", "eval_env_kwargs")
LIST_TYPES = (tuple, list, collections.abc.Sequence)


class Reply(NamedTuple):
    has_failed: bool
    output: str
    errors: str


def last_json(output: str) -> Any:
    return json.loads(output[output.rfind("\n{") + 1 :])


def run_as_main(script: Path, arguments: list[str]) -> tuple[ModuleType, Reply]:
    """Run a script as Python would, and keep what it has defined."""
    module = ModuleType("__main__")
    module.__file__ = str(script)
    sys.modules["__main__"] = module
    sys.argv = [str(script), *arguments]
    home = str(home_of(script))
    sys.path.insert(0, home)
    output = io.StringIO()
    errors = io.StringIO()
    has_failed = False
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        try:
            exec(compile(script.read_bytes(), script, "exec"), vars(module))
        except SystemExit as ending:
            has_failed = bool(ending.code)
            if isinstance(ending.code, str):
                errors.write(ending.code)
        except Exception:
            has_failed = True
            traceback.print_exc(limit=-1)
    sys.path.remove(home)
    return module, Reply(has_failed, output.getvalue(), errors.getvalue())


def type_of_hint(hint: Any) -> tuple[bool, str]:
    """Whether a flag takes several values, and the name of their type."""
    if typing.get_origin(hint) in (typing.Union, UnionType):
        *_, hint = (each for each in typing.get_args(hint) if each is not NoneType)
    origin = typing.get_origin(hint) or hint
    if origin in LIST_TYPES:
        _, name = type_of_hint((*typing.get_args(hint), str)[0])
        return True, name
    return False, getattr(origin, "__name__", "str")


def type_of_value(value: Any) -> tuple[bool, str]:
    if isinstance(value, list):
        return True, type(value[0]).__name__ if value else "str"
    return False, type(value).__name__


def describe(script: Path) -> Reply:
    """Its flags are the fields of its `Flags`, or else whatever it prints as its settings."""
    module, reply = run_as_main(script, ["--help"])
    types = {}
    kind = module.seams().Flags if hasattr(module, "seams") else getattr(module, "Flags", None)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        types = {name: type_of_hint(hint) for name, hint in typing.get_type_hints(kind).items()}
    elif not reply.has_failed:
        _, reply = run_as_main(script, ["--print-config"])
        with contextlib.suppress(ValueError):
            types = {name: type_of_value(value) for name, value in last_json(reply.output).items()}
    description = {
        "flags": types,
        "is_algorithm_file": hasattr(module, "ALGORITHM"),
        "core_version": getattr(module, "CORE_VERSION", None),
    }
    return Reply(has_failed=False, output=json.dumps(description), errors="")


class Respondent:
    """One script. Once it has stated today's core, it is used as a module, which is quicker."""

    def __init__(self, script: Path) -> None:
        self.script = script
        self.module: ModuleType | None = None
        self.tried_tasks: set[str] = set()

    def try_task(self, module: ModuleType, flags: Any) -> None:
        """Open the environments, and shape an agent for them."""
        import jax

        task = json.dumps([getattr(flags, name) for name in TASK + EVALUATION])
        if task in self.tried_tasks:
            return
        flags = dataclasses.replace(flags, num_envs=1, eval_num_envs=1)
        with contextlib.closing(module.make_env(flags, 0)) as env:
            jax.eval_shape(lambda: module.init_agent(flags, env, jax.random.PRNGKey(0)))
        if flags.eval_episodes and any(getattr(flags, name) for name in EVALUATION):
            module.seams().evaluation_envs.open_new(flags).close()
        self.tried_tasks.add(task)

    def answer(self, arguments: list[str], tries_task: bool) -> Reply:
        if not self.module:
            as_main, reply = run_as_main(self.script, [*arguments, "--print-config"])
            if getattr(as_main, "CORE_VERSION", None) != CORE_VERSION:
                return reply
            self.module = import_script(self.script)
        try:
            with as_our_errors(self.module):
                flags = self.module.seams().resolve_flags(arguments)
                if tries_task:
                    self.try_task(self.module, flags)
        except (UsageError, RunError) as error:
            return Reply(has_failed=True, output="", errors=f"error: {error}")
        return Reply(has_failed=False, output=json.dumps(vars(flags)), errors="")


def leave_with_the_driver() -> None:
    os.read(0, 1)  # The pipe closes when the driver ends, in whatever way.
    os._exit(1)


def main(questions: list[Record]) -> None:
    threading.Thread(target=leave_with_the_driver, daemon=True).start()
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Nothing that a script or a simulator prints can come between the replies.
    respondent_for = functools.cache(Respondent)
    for question in questions:
        script = Path(question["script"])
        if "arguments" in question:
            reply = respondent_for(script).answer(question["arguments"], question["tries_task"])
        else:
            reply = describe(script)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
