"""The image's health check: `python -m proxy.cli.healthcheck [PID]` asks the Lifeline under PID 1 for /livez.

A health check sees neither the container's flags nor a wrapped command's --port, so it looks at the sockets.
"""

import http.client
import socket
import ssl
import sys
from contextlib import closing, suppress
from pathlib import Path

import psutil

TIMEOUT = 3.0
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}

_Address = tuple[str, int]


def main(root: int) -> str | None:
    """Returns what is wrong."""
    if (address := _find_listener(root)) is None:
        return "Lifeline is not listening"
    try:
        try:
            status = _ask(address)
        except (http.client.HTTPException, ConnectionResetError):
            _handshake(address)
            return None
    except OSError as error:
        return f"port {address[1]} does not answer: {error}"
    return None if status == 200 else f"/livez on port {address[1]} answered {status}"


def _find_listener(root: int) -> _Address | None:
    """Parents come first, so an engine's port is never taken for Lifeline's."""
    processes = [psutil.Process(root)]
    for process in processes:
        with suppress(psutil.Error):
            if _is_lifeline(process.cmdline()):
                sockets = [
                    each for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN
                ]
                if sockets:
                    # Both ports will do. The admin port opens last and closes last, and seldom has TLS.
                    host, port = max(sockets, key=lambda each: each.fd).laddr[:2] or ("", 0)
                    return _LOOPBACK.get(host, host), port
            processes += process.children()
    return None


def _is_lifeline(argv: list[str]) -> bool:
    return argv[1:3] == ["-m", "proxy"] or any(Path(word).name == "lifeline" for word in argv[:2])


def _ask(address: _Address) -> int:
    with closing(http.client.HTTPConnection(*address, timeout=TIMEOUT)) as connection:
        connection.request("GET", "/livez")
        return connection.getresponse().status


def _handshake(address: _Address) -> None:
    """The event loop answers a handshake, which is all that /livez shows. It needs no client certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # Nothing is sent or trusted.
    with socket.create_connection(address, TIMEOUT) as connection:
        context.wrap_socket(connection).close()


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 1))
