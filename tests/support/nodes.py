"""A Ray cluster whose nodes each have an address, a network namespace and a temporary folder."""

import collections
import contextlib
import fcntl
import json
import os
import random
import select
import shutil
import struct
import subprocess
import tempfile
import threading
import time
import urllib.request
import uuid
from pathlib import Path

import psutil
import pytest

from tests.support.client import until
from tests.support.processes import BIN

_TOOLS = ("ip", "unshare", "nsenter", "mount")
TUN = "/dev/net/tun"
_TUNSETIFF, _TUN_WITH_NO_HEADER = 0x400454CA, 0x1001


def _can_make_namespaces():
    usable = os.geteuid() == 0 and all(map(shutil.which, _TOOLS))
    return usable and subprocess.run(["unshare", "--net", "--mount", "true"]).returncode == 0


needs_namespaces = pytest.mark.skipif(
    not _can_make_namespaces(), reason="needs root, iproute2 and util-linux, to make namespaces"
)


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Node:
    """Its processes end with its first one."""

    def __init__(self, number, address, folder):
        self.number, self.address, self.folder = number, address, folder
        folder.mkdir()
        kinds = ["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._holder = subprocess.Popen(["unshare", *kinds, "sleep", "infinity"])
        children = psutil.Process(self._holder.pid).children
        (first,) = until(lambda: [child for child in children() if child.name() == "sleep"])
        self.pid = first.pid
        self.run("ip", "link", "set", "lo", "up")

    def command(self, *words):
        return ["nsenter", "-t", str(self.pid), "--net", "--mount", "--pid", *map(str, words)]

    def run(self, *words):
        _run(*self.command(*words))

    @contextlib.contextmanager
    def cut_off(self):
        """Its packets vanish, as when a switch fails."""
        chains = [
            f"chain {hook} {{ type filter hook {hook} priority 0; {side} != lo drop; }};"
            for hook, side in (("input", "iif"), ("output", "oif"))
        ]
        self.run("nft", f"table inet cut {{ {' '.join(chains)} }}")
        try:
            yield
        finally:
            self.run("nft", "delete table inet cut")

    def end(self):
        self._holder.kill()
        self._holder.wait()


class Wire:
    """Carries all packets between two nodes through this process, which delays and loses them.

    So it needs only TUN devices, and not the kernel's `netem`.
    """

    def __init__(self, one, other):
        self.delay_s = self.loss = 0
        self._ends = [_tunnel(one, other), _tunnel(other, one)]
        self._is_open = True
        self._thread = threading.Thread(target=self._carry, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._is_open = False
        self._thread.join()
        for end in self._ends:
            os.close(end)  # Its route goes with it.

    def _carry(self):
        on_the_way, chance = collections.deque(), random.Random(0)
        while self._is_open:
            for end in select.select(self._ends, [], [], 0.002)[0]:
                packet, to = os.read(end, 2**16), self._ends[end == self._ends[0]]
                if chance.random() >= self.loss:
                    on_the_way.append((time.monotonic() + self.delay_s, to, packet))
            while on_the_way and on_the_way[0][0] <= time.monotonic():
                os.write(*on_the_way.popleft()[1:])


def _tunnel(node, to):
    """Route a node's packets for another into a file descriptor, which this gives."""
    end, name = os.open(TUN, os.O_RDWR), f"wire{node.pid}"
    fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITH_NO_HEADER))
    _run("ip", "link", "set", name, "netns", node.pid)
    node.run("ip", "link", "set", name, "up")
    node.run("ip", "route", "add", f"{to.address}/32", "dev", name, "src", node.address)
    return end


class Nodes:
    """They, and this process, are on a bridge in the first of them. None has a route elsewhere."""

    def __init__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="m"))
        self._subnet = f"198.18.{random.randrange(256)}"  # Set aside for tests.
        self.own_address = f"{self._subnet}.254"
        self._token = uuid.uuid4().hex
        self.nodes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.end()
        shutil.rmtree(self._folder, ignore_errors=True)

    def add(self):
        number = len(self.nodes) + 1
        node = Node(number, f"{self._subnet}.{number}", self._folder / str(number))
        self.nodes.append(node)
        if number == 1:
            node.run("ip", "link", "add", "bridge0", "up", "type", "bridge")
            node.run("ip", "address", "add", f"{node.address}/24", "dev", "bridge0")
            self._plug_in([], self.own_address, f"manta{node.pid}")
        else:
            self._plug_in(node.command(), node.address, f"manta{node.pid}", node.pid)
        return node

    def _plug_in(self, within, address, name, pid=None):
        head, own = self.nodes[0], pid or os.getpid()
        peer = ["peer", "name", f"{name}b", "netns", head.pid]
        _run("ip", "link", "add", name, "netns", own, "type", "veth", *peer)
        head.run("ip", "link", "set", f"{name}b", "master", "bridge0", "up")
        _run(*within, "ip", "address", "add", f"{address}/24", "dev", name)
        _run(*within, "ip", "link", "set", name, "up")

    def start_ray(self, node, *flags):
        """On a saturated machine a node can miss a deadline of Ray's, so this tries again."""
        head = self.nodes[0]
        own = {"TMPDIR": str(node.folder), "RAY_TMPDIR": str(self._folder)}
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self._token}
        environment = os.environ | own | token
        del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
        role = ["--head", "--dashboard-host=0.0.0.0"]
        role = role if node is head else [f"--address={head.address}:6379"]
        common = [f"--node-ip-address={node.address}", "--object-store-memory=200000000"]
        command = node.command(BIN / "ray", "start", *role, *common, *flags)
        output = node.folder / "output"
        for _ in range(3):
            with output.open("a") as log:
                if subprocess.call(command, env=environment, stdout=log, stderr=log) == 0:
                    return
        pytest.fail(f"Ray did not start on {node.address}:\n{output.read_text()}")

    def serve_api(self, method, body=None, query=""):
        """The calls that KubeRay makes."""
        request = urllib.request.Request(
            f"http://{self.nodes[0].address}:8265/api/serve/applications/{query}",
            body and json.dumps(body).encode(),
            {"Content-Type": "application/json", "x-ray-authorization": f"Bearer {self._token}"},
            method=method,
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=120) as response:
            return json.loads(response.read() or "{}")
