"""Sets up OpenTelemetry's SDK, which sends spans from a thread and a bounded queue of its own."""

import asyncio
import logging
import os
import threading
from contextlib import suppress
from functools import partial
from time import monotonic
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.propagators.textmap import TextMapPropagator
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.util.re import parse_env_headers

from proxy import __version__
from proxy.config import ConfigError
from proxy.config.tracing import TracingSettings
from proxy.runtime.logs import Logs

FLUSH_TIMEOUT = 2.0
WARN_EVERY = 60.0
_PATH = "/v1/traces"
_COMMAND_LINE = ("process.command_args", "process.command_line")  # Under `run` it holds the engine's key.


class TraceExport:
    def __init__(self, settings: TracingSettings, logs: Logs) -> None:
        """Raises ConfigError."""
        library_log = logging.getLogger("opentelemetry")
        library_log.handlers, library_log.propagate = [_Warnings(logs)], False
        for name in ("OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_TRACES_HEADERS"):
            for value in parse_env_headers(os.environ.get(name, ""), liberal=True).values():
                logs.keep_secret(value)
        try:
            self.propagator = _propagator()
            self._provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(_endpoint(settings))))
        except (ValueError, RuntimeError) as error:
            raise ConfigError(f"tracing: an OTEL_ variable is wrong: {logs.redact(str(error))}") from None
        self.tracer = self._provider.get_tracer("lifeline", __version__)

    async def close(self) -> None:
        """The SDK alone would wait 30 s for a collector that does not answer."""
        flush = threading.Thread(target=self._provider.shutdown, name="trace-flush", daemon=True)
        flush.start()
        await asyncio.to_thread(flush.join, FLUSH_TIMEOUT)


def _propagator() -> TextMapPropagator:
    from opentelemetry import propagate  # The import reads OTEL_PROPAGATORS, and may raise ValueError.

    return propagate.get_global_textmap()


def _resource() -> Resource:
    found = Resource.create().attributes
    attributes = {
        "service.version": __version__,
        **{k: v for k, v in found.items() if k not in _COMMAND_LINE},
    }
    if str(attributes["service.name"]).startswith("unknown_service"):
        attributes["service.name"] = "lifeline"
    return Resource(attributes)


def _endpoint(settings: TracingSettings) -> str | None:
    """None leaves it to the variables."""
    if settings.endpoint is not None:
        url = urlsplit(settings.endpoint.get_secret_value())
        return url._replace(path=url.path.rstrip("/").removesuffix(_PATH) + _PATH).geturl()
    advice = (
        "Lifeline sends only OTLP over HTTP. Set tracing.endpoint to that port of the collector, usually 4318"
    )
    name, protocol = _exporter_variable("PROTOCOL")
    if protocol.lower() not in ("", "http/protobuf"):
        raise ConfigError(f"{name} is not http/protobuf. {advice}")
    if "otlp" not in (os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() or "otlp"):
        raise ConfigError(f"OTEL_TRACES_EXPORTER is not otlp. {advice}")
    name, address = _exporter_variable("ENDPOINT")
    if address and not address.lower().startswith(("http://", "https://")):
        raise ConfigError(f"{name} does not start with http:// or https://. {advice}")
    return None


def _exporter_variable(suffix: str) -> tuple[str, str]:
    """The one for traces beats the one for all signals."""
    name = f"OTEL_EXPORTER_OTLP_TRACES_{suffix}"
    name = name if os.environ.get(name) else f"OTEL_EXPORTER_OTLP_{suffix}"
    return name, os.environ.get(name, "").strip()


class _Warnings(logging.Handler):
    """Brings the library's warnings into Lifeline's log, each kind once a minute."""

    def __init__(self, logs: Logs) -> None:
        super().__init__(logging.WARNING)
        self._logs = logs
        self._loop = asyncio.get_running_loop()
        self._quiet_until: dict[tuple[str, int], float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        place, now = (record.pathname, record.lineno), monotonic()
        is_about_a_client = record.name.startswith(("opentelemetry.trace", "opentelemetry.baggage"))
        if is_about_a_client or now < self._quiet_until.get(place, 0):
            return
        self._quiet_until[place] = now + WARN_EVERY
        # The parser of OTEL_EXPORTER_OTLP_HEADERS would quote a malformed key.
        reason = str(record.msg) if record.name == "opentelemetry.util.re" else record.getMessage()
        with suppress(RuntimeError):  # The exporter's thread can outlive the loop.
            self._loop.call_soon_threadsafe(partial(self._warn, reason))

    def _warn(self, reason: str) -> None:
        self._logs.log.warning("tracing", reason=self._logs.redact(reason))
