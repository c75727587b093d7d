"""Ask scripts for their resolved settings, with `--print-config`.

The questions go to one helper process, so that a sweep pays for JAX's import once.
"""

import contextlib
import io
import json
import runpy
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from .errors import UsageError, require
from .run_folder import Settings
from .script.module import home_of

SECONDS_FOR_EACH = 120


def resolve_settings(commands: list[list[str]]) -> list[Settings]:
    """Each command is a script and its arguments. The first that is refused raises."""
    with tempfile.TemporaryDirectory() as folder:
        questions, answers = Path(folder, "questions"), Path(folder, "answers")
        questions.write_text(json.dumps(commands))
        answers.touch()
        helper = [sys.executable, "-P", "-m", "jitrl.check_flags", str(questions), str(answers)]
        limit = SECONDS_FOR_EACH + len(commands) * 10
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(helper, capture_output=True, stdin=subprocess.DEVNULL, timeout=limit)
        replies = [json.loads(line) for line in answers.read_text().splitlines()]

    settings = []
    for index, (script, *arguments) in enumerate(commands):
        call = " ".join([Path(script).name, *arguments])
        require(index < len(replies), f"`{call} --print-config` crashed or hung.")
        status, output, errors = replies[index]
        require(not status, f"`{call}` was refused:\n{errors.strip() or output.strip()}")
        try:
            settings.append(json.loads(output[output.rfind("\n{") + 1 :]))
        except ValueError as error:
            raise UsageError(f"`{call} --print-config` did not print JSON.") from error
    return settings


def ask(command: list[str]) -> tuple[bool, str, str]:
    """Run a script as Python would. Returns whether it failed, and what it printed."""
    output, errors, failed = io.StringIO(), io.StringIO(), False
    sys.argv = [*command, "--print-config"]
    sys.path.insert(0, str(home_of(Path(command[0]))))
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
    del sys.path[0]
    return failed, output.getvalue(), errors.getvalue()


if __name__ == "__main__":
    questions, answers = map(Path, sys.argv[1:])
    with answers.open("w") as file:
        for command in json.loads(questions.read_text()):
            print(json.dumps(reply := ask(command)), file=file, flush=True)
            if reply[0]:
                break
