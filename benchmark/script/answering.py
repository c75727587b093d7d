"""The helper process of check_flags.py: it puts each command to its script, and prints the replies.

python -m jitrl.script.answering QUESTIONS_AS_JSON_FILE
"""

import contextlib
import dataclasses
import functools
import io
import json
import os
import runpy
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from .module import home_of, import_script

FEW = 4  # commands for one script, which are each run in full
TASK = ("env_id", "env_backend", "env_kwargs", "env_wrappers", "actor_keys")
EVALUATION = ("eval_env_id", "eval_env_backend", "eval_env_kwargs")

Reply = tuple[bool, str, str]  # whether it failed, and what it printed to each stream


def ask(command: list[str]) -> Reply:
    """Run a script as Python would."""
    output, errors, failed = io.StringIO(), io.StringIO(), False
    sys.argv = [*command, "--print-config"]
    sys.path.insert(0, home := str(home_of(Path(command[0]))))
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        try:
            runpy.run_path(command[0], run_name="__main__")
        except SystemExit as ending:
            failed = bool(ending.code)
            if isinstance(ending.code, str):
                errors.write(ending.code)
        except Exception:
            failed = True
            traceback.print_exc(limit=-1)
    sys.path.remove(home)
    return failed, output.getvalue(), errors.getvalue()


class Respondent:
    """One script. Where it has our runtime, it is also used as a module."""

    def __init__(self, script: Path) -> None:
        self.script, self.asked = script, 0
        self.has_runtime = b"\ndef resolve_flags(" in script.read_bytes()
        self.refusals: dict[str, str] = {}  # by task

    @functools.cached_property
    def quick(self) -> Any:
        from .quick_flags import QuickFlags

        return QuickFlags(import_script(self.script))

    def answer(self, arguments: list[str]) -> Reply:
        self.asked += 1
        if self.asked > FEW and self.has_runtime and self.quick.is_offered:
            with contextlib.suppress(Exception, SystemExit):  # The script words a refusal itself.
                return False, json.dumps(vars(self.quick.resolve(arguments))), ""
        return ask([str(self.script), *arguments])

    def try_task(self, arguments: list[str], settings: dict[str, Any]) -> str:
        """Open the environments and shape an agent for them. Returns the refusal, if any."""
        import jax

        task = json.dumps([settings.get(name) for name in TASK + EVALUATION])
        if task not in self.refusals:
            module, self.refusals[task] = self.quick.module, ""
            flags = dataclasses.replace(
                module.resolve_flags(arguments), num_envs=1, eval_num_envs=1
            )
            try:
                with contextlib.closing(module.Environment(flags, 0)) as env:
                    jax.eval_shape(lambda: module.init_agent(flags, env, jax.random.PRNGKey(0)))
                if flags.eval_episodes and any(map(settings.get, EVALUATION)):
                    module.make_evaluation_env(flags).close()
            except (module.UsageError, module.RunError) as error:
                self.refusals[task] = f"error: {error}"
        return self.refusals[task]


def last_json(output: str) -> Any:
    return json.loads(output[output.rfind("\n{") + 1 :])


def leave_with_the_driver() -> None:
    os.read(0, 1)  # The pipe closes when the driver ends, in whatever way.
    os._exit(1)


def main(questions: Path) -> None:
    threading.Thread(target=leave_with_the_driver, daemon=True).start()
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Nothing that a script or a simulator prints can come between the replies.
    commands, tries_tasks = json.loads(questions.read_text())
    respondent_for = functools.cache(Respondent)
    for script, *arguments in commands:
        respondent = respondent_for(Path(script))
        failed, output, errors = respondent.answer(arguments)
        if tries_tasks and respondent.has_runtime and not failed:
            failed = bool(errors := respondent.try_task(arguments, last_json(output)))
        print(json.dumps([failed, output, errors]), file=replies, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
