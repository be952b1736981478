"""Network namespaces that stand for hosts on one switch, with a rank on each. This needs root and iproute2."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

_DEVICE, _SUBNET = "wire", "10.0.0"  # seen only inside the namespaces
_PORT = "29500"
_POLL_SECONDS = 0.5


def _run(command: str) -> None:
    try:
        subprocess.run(command.split(), check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"This benchmark needs root and iproute2. `{command}` failed: {getattr(error, 'stderr', error)}")


@contextlib.contextmanager
def _hosts(count: int, rate: str | None) -> Iterator[list[str]]:
    switch, *names = (f"singa-{os.getpid()}-{name}" for name in ("switch", *range(count)))
    with contextlib.ExitStack() as cleanup:
        for name in (switch, *names):
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {switch} link add switch up type bridge")
        for rank, name in enumerate(names):
            _run(f"ip link add {_DEVICE} netns {name} type veth peer name port{rank} netns {switch}")
            _run(f"ip -n {switch} link set port{rank} master switch up")
            _run(f"ip -n {name} address add {_SUBNET}.{rank + 1}/24 dev {_DEVICE}")
            _run(f"ip -n {name} link set {_DEVICE} up")
            _run(f"ip -n {name} link set lo up")
            if rate:
                _run(f"tc -n {name} qdisc add dev {_DEVICE} root tbf rate {rate} burst 256kb latency 50ms")
        yield names


def run_on_hosts(module: str, count: int, rate: str | None = None) -> int:
    """Runs the module with this program's arguments as each rank, on one thread. `rate` limits what a host sends."""
    variables = os.environ | {"GLOO_SOCKET_IFNAME": _DEVICE, "OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    variables |= {"MASTER_ADDR": f"{_SUBNET}.1", "MASTER_PORT": _PORT, "WORLD_SIZE": str(count)}
    with _hosts(count, rate) as names, contextlib.ExitStack() as cleanup:
        ranks = []
        for rank, name in enumerate(names):
            command = ["ip", "netns", "exec", name, sys.executable, "-m", module, *sys.argv[1:]]
            ranks.append(cleanup.enter_context(subprocess.Popen(command, env=variables | {"RANK": str(rank)})))
            cleanup.callback(ranks[-1].kill)
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(_POLL_SECONDS)
        return int(any(codes))


def sent_bytes() -> int:
    """By this host's interface, with the headers of Gloo, TCP, IP and Ethernet."""
    return int(Path(f"/sys/class/net/{_DEVICE}/statistics/tx_bytes").read_text())
