"""Ray runs only in a network namespace of its own, which has nothing but loopback."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from job_results import results
from user_files import cli

from tallow import InputError
from tallow.batch.cluster import _actors

COMMANDS = {
    "upscale": ["upscale", "in"],
    "map": ["map", "model.onnx", "in", "--part-rows", "3", "--resize", "900"],
}


def isolated(*command):
    pytest.importorskip("ray")
    prefix = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("can't make a network namespace")
    return subprocess.run([*prefix, *map(str, command)], capture_output=True, text=True, timeout=900)


def test_actors_fill_the_nodes():
    nodes = [{"Alive": cpus < 64, "Resources": {"CPU": cpus} if cpus else {}} for cpus in (0, 8, 16, 64)]
    assert (_actors(nodes, None), _actors(nodes, 16), _actors(nodes[:1], None)) == ((6, 4), (1, 16), (1, 4))
    with pytest.raises(InputError, match="lower --threads to 16"):
        _actors(nodes, 17)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_local_cluster_keeps_to_loopback(model, photos):
    (photos(5) / "bad.png").touch()
    cli(*COMMANDS["map"], "-o", "here", status=3)
    tracing = ["strace", "-f", "--seccomp-bpf", "-e", "trace=bind,connect,sendto", "-o", "calls"]
    done = isolated(*tracing, sys.executable, "-m", "tallow", *COMMANDS["map"], "-o", "out", "--ray")
    assert done.returncode == 3 and "is empty" in done.stderr, done.stderr
    assert results("out") == results("here")
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', Path("calls").read_text()))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.slow
@pytest.mark.parametrize("name, victim", [("upscale", "actor"), ("map", "node")])
def test_a_killed_worker_loses_nothing(name, victim, model, photos):
    photos(120, *((200, 200) if name == "upscale" else (20, 20)))
    cli(*COMMANDS[name], "-o", "here")
    done = isolated(
        sys.executable, Path(__file__).with_name("two_nodes.py"), victim, *COMMANDS[name], "-o", "out"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert results("out") == results("here")
