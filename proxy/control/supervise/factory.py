"""The driver and the log source that the settings give to an engine that is not Lifeline's child."""

from structlog.typing import FilteringBoundLogger

from proxy.config import DriverSettings, LogSourceSettings, Settings
from proxy.control.supervise.docker_api import DockerApi
from proxy.control.supervise.drivers.base import Driver
from proxy.control.supervise.drivers.command import CommandDriver
from proxy.control.supervise.drivers.docker import DockerDriver
from proxy.control.supervise.drivers.webhook import WebhookDriver
from proxy.control.supervise.output import OnLine
from proxy.control.supervise.sources.base import Source
from proxy.control.supervise.sources.command import CommandSource
from proxy.control.supervise.sources.docker import DockerSource
from proxy.control.supervise.sources.file import FileSource
from proxy.runtime.descriptor_store import DescriptorStore


def remote_driver(
    driver: DriverSettings, settings: Settings, log: FilteringBoundLogger, store: DescriptorStore, column: int
) -> Driver:
    if driver.command:
        return CommandDriver(driver.command, driver.timeout, store, f"command-{column}")
    if driver.docker:
        api = DockerApi(settings.docker.socket)
        return DockerDriver(api, driver.docker, settings.restart.stop_timeout, driver.timeout, log)
    return WebhookDriver(driver)


def log_source(source: LogSourceSettings, settings: Settings, on_line: OnLine) -> Source:
    if source.command:
        return CommandSource(source.command, on_line)
    if source.docker:
        return DockerSource(DockerApi(settings.docker.socket), source.docker, on_line)
    assert source.file is not None
    return FileSource(source.file, on_line)
