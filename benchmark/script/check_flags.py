"""Ask scripts for their flags, and for their resolved settings with `--print-config`.

The questions go to a helper process, so that the driver never starts JAX, and a sweep does so once.
"""

import collections
import contextlib
import functools
import json
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import NamedTuple

from ..errors import UsageError
from ..files import Record
from ..run_folder import Settings
from .answering import Reply, last_json

SECONDS_FOR_EACH = 120
SECONDS_BETWEEN_LINES = 3
MANY = 50  # commands, from which progress is shown


class FlagType(NamedTuple):
    takes_list: bool = False
    name: str = ""  # of the type of its values, such as "bool" or "int"


class ScriptDescription(NamedTuple):
    flags: dict[str, FlagType]
    is_algorithm_file: bool  # and no peer, or other script
    core_version: int | None


def pass_on_lines(pipe: Iterable[bytes], lines: queue.SimpleQueue[bytes]) -> None:
    with contextlib.suppress(ValueError):  # The pipe has been closed.
        for line in pipe:
            lines.put(line)
    lines.put(b"")


def replies(questions: list[Record]) -> Generator[Reply | None]:
    """One for each question, from one helper. None stands for any after its death."""
    with contextlib.ExitStack() as stack:
        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "questions.json")
        file.write_text(json.dumps(questions))
        helper = subprocess.Popen(
            [sys.executable, "-P", "-m", "jitrl.script.answering", str(file)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        stack.enter_context(helper)
        stack.callback(helper.kill)
        lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=pass_on_lines, args=(helper.stdout, lines), daemon=True).start()

        is_alive = True
        for _ in questions:
            line = b""
            if is_alive:
                with contextlib.suppress(queue.Empty):
                    line = lines.get(timeout=SECONDS_FOR_EACH)
            is_alive = bool(line)
            yield Reply(*json.loads(line)) if line else None


@functools.cache
def describe_version(script: Path, content: bytes) -> ScriptDescription:
    (reply,) = replies([{"script": str(script)}])
    if not reply:
        raise UsageError(f"`{script.name} --help` crashed or hung.")
    described = json.loads(reply.output)
    flags = {name: FlagType(*each) for name, each in described.pop("flags").items()}
    return ScriptDescription(flags, **described)


def describe_script(script: Path) -> ScriptDescription:
    return describe_version(script, script.read_bytes())


def flag_type(script: Path, name: str) -> FlagType:
    return describe_script(script).flags.get(name, FlagType())


def interpret(command: list[str], reply: Reply | None) -> Settings | UsageError:
    script, *arguments = command
    call = " ".join([Path(script).name, *(f"{word:.200}" for word in arguments)])
    if reply is None:
        return UsageError(f"`{call} --print-config` crashed or hung.")
    if reply.has_failed:
        return UsageError(f"`{call}` was refused:\n{reply.errors.strip() or reply.output.strip()}")
    try:
        return last_json(reply.output)
    except ValueError:
        return UsageError(f"`{call} --print-config` did not print JSON.")


def device_of(command: list[str]) -> str:
    return command[command.index("--device") + 1] if "--device" in command[:-1] else "auto"


def answers(
    commands: list[list[str]], tries_tasks: bool = False
) -> Generator[tuple[int, Settings | UsageError]]:
    """Each command's index, with its settings or its refusal. JAX keeps to the first device that it
    is given, so each has a helper of its own. `tries_tasks` also opens the environments."""
    by_device = collections.defaultdict(list)
    for index, command in enumerate(commands):
        by_device[device_of(command)].append(index)
    done = 0
    next_line = 0.0
    for indices in by_device.values():
        questions = [
            {"script": script, "arguments": arguments, "tries_task": tries_tasks}
            for script, *arguments in (commands[index] for index in indices)
        ]
        with contextlib.closing(replies(questions)) as received:
            for index, reply in zip(indices, received, strict=True):
                yield index, interpret(commands[index], reply)
                done += 1
                is_due = time.monotonic() > next_line or done == len(commands)
                if len(commands) >= MANY and is_due:
                    print(f"checked {done:,} of {len(commands):,} commands", file=sys.stderr)
                    next_line = time.monotonic() + SECONDS_BETWEEN_LINES


def resolve_settings(commands: list[list[str]], tries_tasks: bool = False) -> list[Settings]:
    """Each command is a script and its arguments. The first that is refused raises."""
    settings = {}
    with contextlib.closing(answers(commands, tries_tasks)) as received:
        for index, answer in received:
            if isinstance(answer, UsageError):
                raise answer
            settings[index] = answer
    return [settings[index] for index in range(len(commands))]
