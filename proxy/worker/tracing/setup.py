"""Builds the tracer. OpenTelemetry is imported only if tracing is on."""

import os
from typing import TYPE_CHECKING

from proxy.config import ConfigError
from proxy.config.tracing import TracingSettings
from proxy.runtime.logs import Logs

if TYPE_CHECKING:
    from proxy.worker.tracing.spans import Traces


def import_tracing(settings: TracingSettings) -> None:
    """Raises ConfigError."""
    if settings.enabled and not _switched_off():
        try:
            import proxy.worker.tracing.export
            import proxy.worker.tracing.spans  # noqa: F401
        except ModuleNotFoundError:
            raise ConfigError(
                "tracing needs the extra `otel`. In Lifeline's source: pip install '.[otel]'"
            ) from None


def open_tracer(settings: TracingSettings, logs: Logs) -> "Traces | None":
    """After `import_tracing`. Raises ConfigError."""
    if not settings.enabled:
        return None
    if reason := _switched_off():
        logs.log.info(f"tracing is off, since {reason}")
        return None
    from proxy.worker.tracing.export import TraceExport
    from proxy.worker.tracing.spans import Traces

    return Traces(TraceExport(settings, logs))


def _switched_off() -> str | None:
    for name, off in ("OTEL_SDK_DISABLED", "true"), ("OTEL_TRACES_EXPORTER", "none"):
        if os.environ.get(name, "").strip().lower() == off:
            return f"{name} is {off}"
    return None
