"""The ports of the demo's engines. They outlast restarts and upgrades, so printed commands keep working."""

import atexit
import os

from proxy.control.supervise.ports import reserve_port

_VARIABLE = "DEMO_ENGINE_PORTS"


def reserve_engine_ports() -> list[int]:
    """The top process holds the claims, and an upgrade inherits its environment."""
    if _VARIABLE not in os.environ:
        reserved = dict(reserve_port(()) for _ in range(2))
        for claim in reserved.values():
            atexit.register(claim.close)
        os.environ[_VARIABLE] = " ".join(map(str, reserved))
    return [int(port) for port in os.environ[_VARIABLE].split()]
