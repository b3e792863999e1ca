"""Makes one stream for the client out of the streams of several engines. Each engine's part is a leg."""

from proxy.worker.stream.methods import Method, Mode
from proxy.worker.stream.relay import Relay
from proxy.worker.stream.stream import Stream, Streams

__all__ = ["Method", "Mode", "Relay", "Stream", "Streams"]
