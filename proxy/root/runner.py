"""The process around Lifeline: standard streams, limits, logs and the event loop."""

import asyncio
import gc
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvloop

from proxy.config import Live, Settings
from proxy.config.credentials import load_credentials
from proxy.control.reloading import SettingsSource
from proxy.control.supervise.preflight import check_settings, is_backend_address
from proxy.engine.client import open_session
from proxy.root.lifeline import Lifeline
from proxy.runtime.listener import raise_open_file_limit
from proxy.runtime.logs import Logs


def serve(
    load: Callable[[], Settings], path: Path | None, on_listening: Callable[[Lifeline], None] = lambda _: None
) -> None:
    """Runs until SIGTERM or SIGINT. Raises ConfigError or StartupError.

    `load` is called again for each reload, and `path` is the file whose change causes one.
    """
    settings = load()
    check_settings(settings)
    source, credentials = SettingsSource(load, path, settings), load_credentials(settings)
    _fill_closed_streams()
    raise_open_file_limit()
    logs = Logs(settings.log, credentials.secrets)
    # That engine may not be listening yet, and would then find its port gone.
    if is_backend_address(settings, settings.admin_host, settings.admin_port):
        logs.log.warning(f"admin port {settings.admin_port} is a backend's; using a free one")
        settings = settings.model_copy(update={"admin_port": 0})

    def report(_loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        logs.show_internal_error(context.get("exception") or context["message"])

    async def run() -> None:
        asyncio.get_running_loop().set_exception_handler(report)
        async with open_session() as session:
            await Lifeline(Live(settings, credentials), source, logs, session).run(on_listening)

    _tune_garbage_collector()
    try:
        uvloop.run(run())
    finally:
        logs.sink.close()


def _tune_garbage_collector() -> None:
    """Requests leave no cycles behind, and each walk through the heap holds up every stream."""
    gc.freeze()
    gc.set_threshold(5000, 5, 10)


def _fill_closed_streams() -> None:
    """Otherwise a socket would take a closed stream's number, and the log would be written to it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    if sys.stderr is None:
        sys.stderr = os.fdopen(2, "w", closefd=False)
