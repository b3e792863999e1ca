"""Hooks that spare the suite time which would test nothing."""

import gc
import os
import sys
import tempfile

import pytest
import trustme
from xdist.scheduler import WorkStealingScheduling

from tests.harness.forks import fork_server

# Until the tests are collected: the SDKs bring thousands of modules, which each full collection would walk.
gc.disable()
# Without cached bytecode, each worker and each of hundreds of starts would compile everything again.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        if "LIFELINE_TEST_ENGINE" not in os.environ:  # A real engine may download its model.
            _trust_one_authority(config)
        fork_server()


def _trust_one_authority(config):
    """aiohttp and each SDK client would parse all of the machine's, for tests that stay on loopback."""
    directory = tempfile.TemporaryDirectory()
    config.add_cleanup(directory.cleanup)
    os.environ["SSL_CERT_FILE"] = f"{directory.name}/authority.pem"
    trustme.CA().cert_pem.write_to_path(os.environ["SSL_CERT_FILE"])


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Slow tests come in runs, and xdist's default would leave one worker to finish such a run alone."""
    return WorkStealingScheduling(config, log) if config.getvalue("dist") == "load" else None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
