"""What the log holds, what it never holds, and how it looks."""

import asyncio
import json
import os
import pty
import re
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest

from proxy.config import LogSettings
from proxy.runtime.log_sink import MAX_PENDING, LogSink
from proxy.runtime.logs import Logs, describe_error, redact
from tests.forwarding.raw_http import CHAT, ask, request
from tests.forwarding.scripted import STREAMED, answer, event, sends, stream
from tests.harness.processes import LIFELINE, SIMULATE, clean_environment
from tests.harness.waiting import eventually

COLOUR = re.compile(r"\x1b\[[0-9;]*m")


async def test_json_lines_carry_the_request_id_and_no_prompt_or_key(stage, engine):
    proxy = await stage.serve(
        engine, health={"api_key": "SECRET-probe"}, log={"level": "debug"}, retry={"max_attempts": 2}
    )
    engine.script = sends(stream(event("SECRET answer")))
    ok = await ask(proxy, request(body=STREAMED))

    headers = [("Authorization", "Bearer SECRET-key"), ("X-Api-Key", "SECRET-key")]
    prompt = b'{"model": "SECRET", "messages": [{"role": "user", "content": "SECRET prompt"}]}'
    echo = b'{"error": {"message": "cannot handle SECRET prompt", "type": "SECRET", "code": %d}}'
    for engine.script in (
        sends(answer(echo % 400, 400)),
        sends(answer(echo % 500, 500)),
        sends(stream(event("SECRET answer"), b"data: %s\n\n" % (echo % 500))),
        sends(b"SECRET, which is not HTTP\r\n\r\n"),
    ):
        await ask(proxy, request(f"{CHAT}?key=SECRET", prompt, [*headers, ("X-Request-Id", "mine")]))
    for refused in (
        request("/SECRET", prompt, headers),
        request(headers=[("Authorization", "Bearer SECRET\x01")]),
        request(headers=[("Authorization", "Bearer SECRET" + "x" * 70_000)]),
        request(body=b"", headers=[("Transfer-Encoding", "chunked")]) + b"SECRET\r\n",
        b"SECRET SECRET\r\n\r\n",
    ):
        assert (await ask(proxy, refused)).status in (400, 404)
    unusable = await ask(proxy, request("/other", headers=[("X-Request-Id", "SECRET\twith space")]))

    assert "SECRET" not in await proxy.log_text()
    lines = [json.loads(line) for line in (await proxy.log_text()).split("\n")[:-1]]
    assert all({"event", "level", "timestamp"} <= line.keys() for line in lines)

    def about(request_id):
        return [line for line in lines if line.get("request_id") == request_id]

    [line] = about(ok.header("x-request-id"))
    expected = {"event": "request", "route": CHAT, "status": 200, "outcome": "ok", "backend": "backend-0"}
    assert expected.items() <= line.items()
    assert line["first_token_seconds"] <= line["seconds"]
    assert [line["level"] for line in about(unusable.header("x-request-id"))] == ["warning"]
    assert [line["event"] for line in about("mine")].count("request") == 4
    assert "retrying" in [line["event"] for line in about("mine")]


@asynccontextmanager
async def on_terminal(state_home, *arguments, **env):
    """Runs Lifeline on a pseudo-terminal, and yields a function that returns the screen's text."""
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    process = await asyncio.create_subprocess_exec(
        *LIFELINE, *arguments, stdin=subprocess.DEVNULL, stdout=terminal, stderr=terminal,
        env=clean_environment(state_home, **env),
    )  # fmt: skip
    shown = bytearray()

    def read():
        with suppress(BlockingIOError):
            while True:
                shown.extend(os.read(screen, 65536))
        return shown.decode(errors="replace")

    try:
        yield read
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        os.close(screen)
        os.close(terminal)


@pytest.mark.parametrize("no_color", ["", "1"])
async def test_a_terminal_gets_readable_lines(tmp_path, no_color):
    said = r"Received request c-1: prompt: \047SECRET\047\nmy key is SECRET-key\nbell\007 title\033]0;x\n"
    engine = ["sh", "-c", f'printf "{said}"; exec "$@"', "sh", *SIMULATE, "--port", "{port}"]
    arguments = ["run", "--port", "0", "--admin-port", "0", "--", *engine]
    async with on_terminal(
        tmp_path, *arguments, NO_COLOR=no_color, LIFELINE_HEALTH__API_KEY="SECRET-key"
    ) as read:

        async def shown(pattern):
            return await eventually(lambda: re.search(pattern, COLOUR.sub("", read())))

        url = (await shown(r"\d\d:\d\d:\d\d \[info *\] listening +url=(\S+) "))[1]
        await ask(SimpleNamespace(url=url), request("/sleep", headers=[("X-Request-Id", "mine")]))
        await shown(r"\[warning *\] request +request_id=mine .*outcome=route_not_allowed")
        await shown(r"\[replica-0\] bell +title")
        screen = read()

    assert bool(COLOUR.search(screen)) != bool(no_color)
    assert "[replica-0] my key is [removed]" in screen
    assert not re.search(r'SECRET|"event"|[\x07\x1b]', COLOUR.sub("", screen))


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("INFO 07-03 logger.py:37] Received request cmpl-1-0: prompt: 'SECRET', params: X", "cmpl-1-0"),
        ("Received request chatcmpl-an id: with spaces: prompt: 'SECRET'", "chatcmpl-an id"),
        ("Request chatcmpl-1 details: prompt: 'SECRET', prompt_token_ids: [1]", "chatcmpl-1"),
        ("Generated response chatcmpl-1 (streaming delta): output: 'SECRET'", "chatcmpl-1"),
        ("args: Namespace(api_key='SECRET', port=8000)", "port=8000"),
        ("non-default args: {'api_key': ['SECRET]', \"SECRET's\"], 'port': 8000}", "'port': 8000"),
        ("non-default args: {'hf_token': 'SECRET', 'port': 8000}", "'port': 8000"),
        ('127.0.0.1:1 - "POST /v1/completions?key=SECRET HTTP/1.1" 200 OK', 'HTTP/1.1" 200'),
        ("Avg prompt throughput: 1.0 tokens/s, api_key=None", "throughput: 1.0 tokens/s, api_key=None"),
    ],
)
def test_what_vllm_prints_of_prompts_and_keys_is_removed(line, kept):
    shown = redact(line, [])
    assert ("SECRET" in shown, kept in shown) == (False, True)


def test_an_exception_is_described_without_its_message():
    with pytest.raises(ValueError, match="SECRET") as raised:
        int("SECRET")
    described = describe_error(raised.value)
    assert (described["error"], "SECRET" in str(described)) == ("ValueError", False)
    assert described["at"][0].startswith(__file__)


def test_the_level_hides_lifelines_lines_but_not_the_engines_and_any_text_can_be_logged(
    tmp_path, monkeypatch
):
    path = tmp_path / "log"
    with path.open("w") as file:
        monkeypatch.setattr(sys, "stderr", file)
        logs = Logs(LogSettings(level="warning"), [])
        logs.log.info("hidden")
        logs.log.warning("shown", reason="no file \udcff\n100%s")
        logs.show_engine_output("gpu", "loading 100%s")
        logs.sink.close()
    warning, output = map(json.loads, path.read_text().splitlines())
    assert (warning["reason"], output["line"]) == ("no file \udcff\n100%s", "loading 100%s")


@pytest.mark.parametrize("blocking", [True, False])
async def test_a_stalled_reader_blocks_nobody_and_costs_only_whole_lines(blocking):
    source, descriptor = os.pipe()
    os.set_blocking(descriptor, blocking)
    sink, size = LogSink(descriptor), 100_000
    count = 2 * MAX_PENDING // size
    for number in range(count):
        sink.write_line(str(number).ljust(size))
    kept = count - sink.dropped
    assert 0 < kept * size <= MAX_PENDING

    with os.fdopen(source, "rb") as reader:
        lines = await asyncio.to_thread(lambda: [reader.readline() for _ in range(kept)])
    assert [(int(line), len(line)) for line in lines] == [(number, size + 1) for number in range(kept)]
    sink.write_line("to a closed pipe")
    sink.close()
    os.close(descriptor)
