"""Runs a job's tasks through Ray Data, which places the actors and repeats what a lost one was doing."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import site
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tallow.batch.work import LOCAL, Advance, JobPlan, Outcome, Worker
from tallow.errors import DeviceError, InputError, TallowError
from tallow.support import settings, system
from tallow.support.extras import needs

_ACTOR_THREADS = 4
_MAX_GROUPS = 20_000
_HOME_VARIABLES = ("HOME", "USERPROFILE")
_QUIETLY: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextlib.contextmanager
def kept_to_loopback() -> Iterator[None]:
    """Goes around the first import of Ray, and the life of a cluster on this machine.

    Even with usage statistics off, Ray asks the clouds' metadata addresses where it is, unless it finds a
    cluster configuration in the home folder.
    """
    with tempfile.TemporaryDirectory(prefix="tallow-ray-", ignore_cleanup_errors=True) as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this binds to loopback.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "nowhere:",  # It reports that statistics are off.
        }
        with _environment(variables | dict.fromkeys(_HOME_VARIABLES, home)):
            yield


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
    log_level = {"RAY_BACKEND_LOG_LEVEL": os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")}
    with _environment(log_level), kept_to_loopback() if address == LOCAL else contextlib.nullcontext():
        with needs("ray", "--ray"):
            import ray.data

        own: dict[str, Any] = {
            "num_cpus": system.cpu_count(),
            "resources": {"TPU": 0},  # Looking for them also asks a metadata address.
            "include_dashboard": False,
            "object_store_memory": 256 << 20,  # Only names pass through it.
            "_node_ip_address": "127.0.0.1",
        }
        try:
            ray.init(address, **_QUIETLY, **(own if address == LOCAL else {}))
        except Exception as error:
            remedy = "give the head's HOST:PORT, or `auto` on one of its machines, after the other arguments"
            raise DeviceError(f"can't reach the Ray cluster {address!r}: {error}", remedy=remedy) from error
        try:
            yield ray
        finally:
            ray.shutdown()


class _Actor:
    def __init__(self, start: Callable[[int], Worker], threads: int, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        self._start, self._threads = start, threads
        self._worker: Worker | None = None

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, list[str]]:
        """Our errors travel as results: Ray would bury their message in tracebacks."""
        tasks = [task for group in batch["tasks"] for task in _unpacked(group)]
        try:
            self._worker = self._worker or self._start(self._threads)
            result: list[Outcome] | TallowError = list(self._worker.work(tasks, lambda files: None))
        except TallowError as error:
            result = error
        return {"result": [_packed(result)]}


def _packed(thing: object) -> str:
    return pickle.dumps(thing).hex()  # Text passes through Arrow and NumPy unchanged.


def _unpacked(text: str) -> Any:
    return pickle.loads(bytes.fromhex(text))


def _actors(nodes: list[dict[str, Any]], threads: int | None) -> tuple[int, int]:
    """How many actors fit, and the CPUs of each."""
    cpus = [count for node in nodes if node["Alive"] and (count := int(node["Resources"].get("CPU", 0)))]
    threads = min([_ACTOR_THREADS, *cpus]) if threads is None else settings.thread_count(threads)
    if cpus and threads > max(cpus):
        raise InputError(f"no node has {threads} CPUs for an actor", remedy=f"lower --threads to {max(cpus)}")
    return max(1, sum(count // threads for count in cpus)), threads


def work_on_cluster(
    address: str, start: Callable[[int], Worker], threads: int | None, plan: JobPlan, advance: Advance
) -> Iterator[Outcome]:
    """Every node must see the inputs and the output folder at the same paths."""
    real_home = {
        name: os.environ[name] for name in _HOME_VARIABLES if name in os.environ and address == LOCAL
    }
    with _connected(address) as ray:
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        actors, threads = _actors(ray.nodes(), threads)
        # Several tasks at once let an actor overlap its reading and writing.
        size = max(1, min(8, len(plan.tasks) // (8 * actors)), len(plan.tasks) // _MAX_GROUPS)
        groups = [{"tasks": _packed(plan.tasks[at : at + size])} for at in range(0, len(plan.tasks), size)]
        first_actors = min(actors, len(groups))
        results = ray.data.from_items(groups, override_num_blocks=len(groups)).map_batches(
            _Actor,
            fn_constructor_args=(start, threads, real_home),
            batch_size=1,
            num_cpus=threads,
            compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=first_actors, max_size=len(groups)),
        )
        try:
            for batch in results.iter_batches(batch_size=None, prefetch_batches=0):
                for result in map(_unpacked, batch["result"]):
                    if isinstance(result, TallowError):
                        raise result
                    advance(sum(not outcome.error for outcome in result))
                    yield from result
        except ray.exceptions.RayError as error:
            remedy = "check that every node has this version of tallow, and run the same command to resume"
            raise DeviceError(f"the Ray job failed: {error}", remedy=remedy) from error
