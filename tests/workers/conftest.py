from tests.forwarding.conftest import engine, start_engine  # noqa: F401
