"""`tallow cache`."""

from __future__ import annotations

import time

import click

import tallow
from tallow.cli.terminal import byte_size, say, say_table
from tallow.driver import kernel_cache
from tallow.support import settings
from tallow.timing.wording import counted

_WIDEST_DESCRIPTION = 90


@click.group("cache")
def command() -> None:
    """Show or empty the cache of compiled kernels, plans and weights."""


@command.command("list")
@click.option("--full", is_flag=True, help="Don't shorten the descriptions.")
def list_kernels(full: bool) -> None:
    """List the cached kernels, plans and weights, least recently used first."""
    kernels, plans = kernel_cache.entries(), kernel_cache.entries(kernel_cache.PLAN)
    entries = sorted(
        kernels + plans + kernel_cache.entries(kernel_cache.WEIGHTS), key=lambda entry: entry.last_used
    )
    rows = [
        (
            time.strftime("%Y-%m-%d", time.localtime(entry.last_used)),
            byte_size(entry.size),
            entry.description if full else _shortened(entry.description),
        )
        for entry in entries
    ]
    say_table(rows, right=[1])
    total, limit = byte_size(sum(entry.size for entry in entries)), byte_size(settings.cache_limit())
    counts = f"{_kernels(len(kernels))} and {counted(len(plans), 'plan')}"
    say(f"{counts}, {total} of at most {limit}, in {kernel_cache.folder()}")


@command.command("clear")
def clear() -> None:
    """Delete the cached kernels, plans and weights. They are made again when needed."""
    say(f"deleted {_kernels(kernel_cache.clear())} from {kernel_cache.folder()}")
    if left := kernel_cache.entries():
        raise tallow.TallowError(
            f"{_kernels(len(left))} could not be deleted", remedy="check the folder's access"
        )


def _kernels(count: int) -> str:
    return counted(count, "kernel")


def _shortened(text: str) -> str:
    """The end names the instruction set."""
    half = _WIDEST_DESCRIPTION // 2
    return text if len(text) <= _WIDEST_DESCRIPTION else f"{text[: half + 25]}...{text[28 - half :]}"
