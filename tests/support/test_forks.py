"""A child that was forked while another thread was in the middle of something."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import tallow
from tallow.support import forks

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]

# The other thread dawdles at the first call made inside the named function, and the main thread forks then.
FORK_INSIDE = """
import os, signal, sys, threading, time, tallow
name, file = sys.argv[1:]
inside = threading.Event()

def work():
    with tallow.profile() as profile:
        total = tallow.concat([tallow.ones(3, 2), tallow.ones(1, 2)]).sum().item()
    return total == 8 and profile.phases["kernels"] > 0

def dawdle(frame, event, argument):
    caller = frame.f_back.f_code
    if caller.co_name == name and caller.co_filename.endswith(file):
        sys.settrace(None)
        inside.set()
        time.sleep(0.2)

other = threading.Thread(target=lambda: sys.settrace(dawdle) or work())
other.start()
assert inside.wait(60)
if not os.fork():
    signal.alarm(60)
    os._exit(not work())
other.join()
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.parametrize(
    "name, file",
    [
        ("<module>", "lazy/tensors.py"),  # A public name's first use.
        ("<module>", "timing/accounts.py"),  # An import inside a function.
        ("_find_fields", "records.py"),
        ("split_phases", "accounts.py"),  # A cached property.
        ("link", "compiler.py"),
    ],
)
def test_the_child_can_do_the_same_work(name, file):
    subprocess.run([sys.executable, "-c", FORK_INSIDE, name, file], check=True, timeout=200)


def in_child(check):
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        try:
            os._exit(not check())
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("make", [threading.Lock, threading.RLock])
def test_a_fork_waits_for_locks_that_are_taken_in_any_order(make):
    locks, steps, begun = [forks.fork_safe_lock(make) for _ in range(6)], [], threading.Event()

    def work():
        with locks[3]:
            begun.set()
            for lock in locks[:3] + locks[4:]:
                with lock:
                    time.sleep(0.01)
                    steps.append(lock)

    (other := threading.Thread(target=work)).start()
    begun.wait()
    assert in_child(lambda: len(steps) == 5 and all(lock.acquire(False) for lock in locks))
    other.join()
    for lock in locks:
        assert lock.acquire(False)
        lock.release()


def test_a_lock_that_stays_held_is_opened_in_the_child_and_the_forkers_own_is_kept(monkeypatch):
    monkeypatch.setattr(forks, "MAX_FORK_DELAY", 0.05)
    stuck, own = forks.fork_safe_lock(threading.Lock), forks.fork_safe_lock()
    with stuck, own:
        assert in_child(lambda: stuck.acquire(False) and own.release() is None)


def test_no_lock_is_made_in_another_way():
    package = Path(tallow.__file__).parent
    pattern = r"(?<!type\()threading\.(R?Lock\(|Semaphore\(|Condition\(\))"
    pattern += r"|functools(\.| import .*)cached_property"
    found = [path for path in package.rglob("*.py") if re.search(pattern, path.read_text("utf-8"))]
    assert [path.name for path in found] == ["forks.py"]
