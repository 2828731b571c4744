"""The `tallow` command. Each subcommand is the `command` of the module that has its name."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

import click

import tallow
from tallow.cli.terminal import complain, escape_unencodable_output

# In the order of `tallow --help`. A module is imported only when its command is wanted.
COMMANDS = [
    "run",
    "chat",
    "serve",
    "info",
    "check",
    "exec",
    "upscale",
    "map",
    "explain",
    "bench",
    "devices",
    "warm",
    "cache",
]

INTERRUPTED = 130


class _Commands(click.Group):
    def main(self, *args: Any, **settings: Any) -> Any:
        escape_unencodable_output()
        # On Windows click expands wildcards in the shell's place, but a script's arguments are its own.
        settings.setdefault("windows_expand_args", sys.argv[1:2] != ["exec"])
        return super().main(*args, **settings)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"tallow.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when `head` has seen enough.
        except (tallow.TallowError, OSError, MemoryError) as error:
            if os.environ.get("TALLOW_TRACEBACK"):
                raise
            complain(str(error) or "out of memory")
            sys.exit(1)
        except KeyboardInterrupt:
            complain("interrupted")
            sys.exit(INTERRUPTED)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(tallow.__version__, prog_name="tallow")
def main() -> None:
    """Run neural networks on kernels generated for this machine."""
