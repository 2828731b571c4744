"""Servers on loopback: in this process, or as `tallow serve`."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import time

from prometheus_client.parser import text_string_to_metric_families

from tallow.server import running


class Address:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def send(self, path, body=None, **headers):
        """The connection, with its answer unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict | list) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, data, {"Connection": "close", **headers})
        return connection

    def ask(self, path, body=None, **headers):
        with contextlib.closing(self.send(path, body, **headers)) as connection:
            reply = connection.getresponse()
            is_json = reply.headers["content-type"] == "application/json"
            return reply.status, json.load(reply) if is_json else reply.read()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1].decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(each.value for each in samples if each.name == f"tallow_{name}" and each.labels == labels)

    def wait_for(self, name, value, **labels):
        for _ in range(3000):
            if self.metric(name, **labels) == value:
                return
            time.sleep(0.005)
        raise AssertionError(f"{name} is {self.metric(name, **labels)}, not {value}")


@contextlib.contextmanager
def serving(service, api_key=None, max_requests=64):
    with running.listen("127.0.0.1", 0) as listener:
        address, server = (
            Address(listener.getsockname()[1]),
            running.Server(service, listener, api_key, max_requests),
        )
        try:
            server.start()
            yield address
        finally:
            server.stop()


@contextlib.contextmanager
def command(*words):
    """The process, and its address."""
    words = [sys.executable, "-m", "tallow", "serve", *map(str, words), "--port", "0", "--threads", "1"]
    variables = {name: value for name, value in os.environ.items() if name != "TALLOW_API_KEY"}
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=variables) as process:
        try:
            said = ""
            while not (found := re.search(r"ready at http://127\.0\.0\.1:(\d+)", said)):
                said += (line := process.stderr.readline())
                assert line, said
            yield process, Address(int(found[1]))
        finally:
            process.kill()
