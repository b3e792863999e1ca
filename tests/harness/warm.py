"""What the fork server does once, so that no fork has to."""

import encodings.idna  # noqa: F401

import kubernetes_asyncio  # noqa: F401

import proxy.cli.main
import proxy.engine.wrapping
import proxy.root.launcher
import proxy.root.start
import proxy.sim.cli
import proxy.sim.server  # noqa: F401
from proxy.diagnose.catalogue import load_catalogue

load_catalogue()  # Its hundreds of patterns stay in the cache of `re`.
