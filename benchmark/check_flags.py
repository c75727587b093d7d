"""Ask scripts for their resolved settings, with `--print-config`.

The questions go to a helper process, so that a sweep pays for JAX's import once.
"""

import collections
import contextlib
import json
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator
from pathlib import Path

from .errors import UsageError
from .run_folder import Settings
from .script.answering import Reply, ask, last_json

__all__ = ["answers", "ask", "resolve_settings"]

SECONDS_FOR_EACH = 120
SECONDS_BETWEEN_LINES = 3
MANY = 50  # commands, from which progress is shown


def interpret(command: list[str], reply: Reply | None) -> Settings | UsageError:
    call = " ".join([Path(command[0]).name, *(f"{word:.200}" for word in command[1:])])
    if reply is None:
        return UsageError(f"`{call} --print-config` crashed or hung.")
    failed, output, errors = reply
    if failed:
        return UsageError(f"`{call}` was refused:\n{errors.strip() or output.strip()}")
    try:
        return last_json(output)
    except ValueError:
        return UsageError(f"`{call} --print-config` did not print JSON.")


def replies(commands: list[list[str]], tries_tasks: bool) -> Generator[Reply | None]:
    """One for each command, from one helper. None stands for any after its death."""
    with contextlib.ExitStack() as stack:
        questions = Path(stack.enter_context(tempfile.TemporaryDirectory()), "questions")
        questions.write_text(json.dumps([commands, tries_tasks]))
        command = [sys.executable, "-P", "-m", "jitrl.script.answering", str(questions)]
        pipe, lines = subprocess.PIPE, queue.SimpleQueue[bytes]()
        helper = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        stack.enter_context(helper)
        stack.callback(helper.kill)

        def listen() -> None:
            with contextlib.suppress(ValueError):  # The pipe has been closed.
                for line in helper.stdout or ():
                    lines.put(line)
            lines.put(b"")

        threading.Thread(target=listen, daemon=True).start()
        is_alive = True
        for _ in commands:
            line = b""
            with contextlib.suppress(queue.Empty):
                line = lines.get(timeout=SECONDS_FOR_EACH) if is_alive else b""
            yield json.loads(line) if (is_alive := bool(line)) else None


def device_of(command: list[str]) -> str:
    return command[command.index("--device") + 1] if "--device" in command[:-1] else "auto"


def answers(
    commands: list[list[str]], tries_tasks: bool = False
) -> Generator[tuple[int, Settings | UsageError]]:
    """Each command's index, with its settings or its refusal. JAX keeps to the first device that it
    is given, so each has a helper of its own. `tries_tasks` also opens the environments."""
    by_device, done, shown = collections.defaultdict(list), 0, 0.0
    for index, command in enumerate(commands):
        by_device[device_of(command)].append(index)
    for indices in by_device.values():
        with contextlib.closing(replies([commands[i] for i in indices], tries_tasks)) as each:
            for index, reply in zip(indices, each, strict=True):
                yield index, interpret(commands[index], reply)
                done += 1
                is_due = time.monotonic() > shown + SECONDS_BETWEEN_LINES or done == len(commands)
                if len(commands) >= MANY and is_due:
                    print(f"checked {done:,} of {len(commands):,} commands", file=sys.stderr)
                    shown = time.monotonic()


def resolve_settings(commands: list[list[str]], tries_tasks: bool = False) -> list[Settings]:
    """Each command is a script and its arguments. The first that is refused raises."""
    settings = {}
    with contextlib.closing(answers(commands, tries_tasks)) as each:
        for index, answer in each:
            if isinstance(answer, UsageError):
                raise answer
            settings[index] = answer
    return [settings[index] for index in range(len(commands))]
