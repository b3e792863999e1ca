"""Where the fuzzer starts: recorded answers and logs, and the words that the parsers look for."""

import ast
import re
from pathlib import Path

from proxy.diagnose.catalogue import load_catalogue

ROOT = Path(__file__).parents[2]
FINDINGS = Path(__file__).with_name("findings")
MAX_LENGTH = 4096
_SOURCES = {
    "tokens": "proxy/apis/*.py",
    "events": "proxy/apis/*.py",
    "errors": "proxy/apis/*.py",
    "logs": "proxy/diagnose/*.py",
    "prompts": "proxy/diagnose/*.py",
}
_TOKENS = b' a\r\\n\r~b\r\\u00e9\r\r","role":"a\r\xe6\xbc\xa2\r c'
_RESPONSES = (
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2;a=b\r\n{}\r\n0\r\nLink: a\r\n\r\n",
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 500 Error\r\nContent-Length: 2\r\nConnection: close\r\n\r\n{}",
    b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
    b"HTTP/1.0 204 No Content\r\nContent-Type: text/event-stream\r\n\r\ndata: a\n\n",
)
_RELAYED = (
    b'{"error":{"code":"engine_dead","restarting":true,"reached":true,"attempts":[{"failure":"aborted"}],'
    b'"engine":{"instance":"a","at":1.0,"state":"dead","restarting":true,"restarts":true,"deaths":1}}}'
)
_METRICS = (
    b"# HELP vllm:prompt_tokens_total Tokens.\n# TYPE vllm:prompt_tokens_total counter\n"
    b'vllm:prompt_tokens_total{backend="a\\"b",model_name="m"} 1.5e+3 17\nlifeline_tasks NaN\n'
    b'vllm:engine_sleep_state{sleep_state="awake",} 0\n'
)


def seeds(name):
    """They include all that was ever found."""
    captures = [path.read_bytes() for path in sorted(ROOT.glob("tests/sim/captures/*.txt"))]
    logs = [path.read_bytes() for path in sorted(ROOT.glob("tests/diagnose/crash-logs/*.log"))]
    bodies = dict.fromkeys(body for each in captures for body in re.findall(rb"\{.*\}", each)[-2:])
    known = {
        "events": [each[-MAX_LENGTH:] for each in captures if b"data:" in each],
        "tokens": [_TOKENS + b"\r" + each[-1000:] for each in captures if b"data:" in each][:8],
        "responses": _RESPONSES,
        "errors": [*bodies, _RELAYED],
        "logs": logs,
        "prompts": [each[-600:] for each in logs],
        "metrics": [_METRICS],
    }[name]
    return [*known, *(path.read_bytes() for path in sorted(FINDINGS.glob(f"{name}-*")))]


def words(name):
    """Coverage cannot see inside a regular expression, so the parsers' own strings are offered."""
    found = {b"\n\n", b"\r\n", b"\x1b[0m", b'{"log":"', b"null", b"[]", b"{}", b'\\"'}
    for path in ROOT.glob(_SOURCES[name]) if name in _SOURCES else ():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(text := node.value, str | bytes):
                found.update((text if isinstance(text, bytes) else text.encode(errors="replace")).split(b"|"))
    if name in ("logs", "prompts"):
        found.update(phrase.encode() for cause in load_catalogue().values() for phrase in cause.match)
    return sorted(word for word in found if 1 < len(word) <= 64)
