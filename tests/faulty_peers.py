"""Runtimes that go wrong in each way that a peer can. A child process imports them from here."""

import os

from tallow.bench.peers import PEERS, Runtime


def _wrong(task):
    run = PEERS["onnxruntime"].prepare(task)
    return lambda: [output * 1.01 for output in run()]


def _refusing(task):
    raise ValueError("no such\nlayer")


def _dying(task):
    os._exit(3)


FAULTY = [
    Runtime("wrong", "numpy", _wrong),
    Runtime("refusing", "numpy", _refusing),
    Runtime("dying", "numpy", _dying),
    Runtime("absent", "a_module_that_is_not_installed", _refusing),
]
