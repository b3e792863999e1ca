"""Builds the tracer. OpenTelemetry is imported only if tracing is on."""

import os
from typing import TYPE_CHECKING

from proxy.config import ConfigError
from proxy.config.tracing import TracingSettings
from proxy.runtime.logs import Logs

if TYPE_CHECKING:
    from proxy.worker.tracing.spans import Traces


def open_tracer(settings: TracingSettings, logs: Logs) -> "Traces | None":
    """Raises ConfigError."""
    if not settings.enabled:
        return None
    for name, off in ("OTEL_SDK_DISABLED", "true"), ("OTEL_TRACES_EXPORTER", "none"):
        if os.environ.get(name, "").strip().lower() == off:
            logs.log.info(f"tracing is off, since {name} is {off}")
            return None
    try:
        from proxy.worker.tracing.export import TraceExport
        from proxy.worker.tracing.spans import Traces
    except ModuleNotFoundError:
        raise ConfigError(
            "tracing needs the extra `otel`. In Lifeline's source: pip install '.[otel]'"
        ) from None
    return Traces(TraceExport(settings, logs))
