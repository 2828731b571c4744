"""`tallow exec`."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from pathlib import Path

import click

import tallow

_STARTUP = Path(tallow.__file__).parent / "onnxruntime" / "startup"


@click.command("exec", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument(
    "arguments", nargs=-1, required=True, type=click.UNPROCESSED, metavar="SCRIPT|-m MODULE [ARGS]..."
)
def command(arguments: tuple[str, ...]) -> None:
    """Run Python with tallow in place of onnxruntime.

    It takes what `python` takes. The Python processes that the program starts get tallow too.
    """
    for argument in arguments:
        if not argument.startswith("-") or argument[1:2] in "cm":
            break
        if argument[1:].isalpha() and argument[1] not in "WX" and set(argument) & set("EIS"):
            cause = f"with {argument}, Python would skip the step that puts tallow in place of onnxruntime"
            raise tallow.InputError(cause, remedy="leave it out, or call tallow.onnxruntime.install()")
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    line, environment = [sys.executable, *arguments], {**os.environ, "PYTHONPATH": path}
    if os.name == "posix":
        os.execve(sys.executable, line, environment)
    # Windows can't replace a process. Ctrl-C reaches the child, which decides what becomes of it.
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(subprocess.call(line, env=environment))
