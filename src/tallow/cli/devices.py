"""`tallow devices`."""

from __future__ import annotations

import click

import tallow
from tallow.cli.terminal import say_table


@click.command("devices")
def command() -> None:
    """List the devices that models can run on."""
    say_table((device.name, device.description) for device in tallow.devices())
