"""Starts Lifeline and the proxies that it is compared with, on loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil

from tests.harness.processes import LIFELINE, Child, Stage, unused_port
from tests.harness.streams import CHAT
from tests.harness.waiting import eventually

PROGRAMS = {"vllm-router": "vllm-router", "SMG": "smg", "nginx": "nginx", "HAProxy": "haproxy"}
NAMES = ("Lifeline", *PROGRAMS)
_NGINX = """daemon off; worker_processes 1; pid nginx.pid; error_log stderr; worker_rlimit_nofile 8192;
events {{ worker_connections 4096; }}
http {{
  access_log off; client_max_body_size 64m; client_body_buffer_size 64m; keepalive_requests 1000000;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  upstream engines {{ {servers} keepalive 512; keepalive_requests 1000000; keepalive_timeout 4s; }}
  server {{
    listen 127.0.0.1:{port} backlog=4096;
    location / {{
      proxy_pass http://engines; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
      proxy_read_timeout 10s;
      proxy_next_upstream error timeout http_500 http_502 http_503 non_idempotent;
    }}
  }}
}}
"""
_HAPROXY = """global
  nbthread 1
  maxconn 4096
listen engines
  mode http
  bind 127.0.0.1:{port}
  timeout connect 5s
  timeout client 60s
  timeout server 10s
  http-reuse always
  option httpchk GET /health
  option http-buffer-request
  option redispatch 1
  retry-on all-retryable-errors
{servers}
"""


@dataclass
class Running:
    url: str
    child: Child

    @property
    def processes(self):
        process = psutil.Process(self.child.pid)
        return [process, *process.children(recursive=True)]

    @property
    def workers(self):
        return [each for each in self.processes if each.name() == "lifeline-worker"]

    def cpu_seconds(self):
        """From the scheduler, which counts nanoseconds and not ticks."""
        tasks = (task for each in self.processes for task in Path(f"/proc/{each.pid}/task").iterdir())
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9

    def megabytes(self):
        """PSS, which counts once what the processes share."""
        return sum(each.memory_full_info().pss for each in self.processes) / 1e6


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        sys.exit(f"Not on the PATH: {', '.join(missing)}. See docs/benchmarks.md.")


def divide_cores(for_proxy=1, for_load=1):
    """Moves this process, and so the engines and the load, to some cores. Returns others, for the proxy."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < for_proxy + for_load:
        sys.exit(f"This benchmark needs {for_proxy + for_load} cores.")
    os.sched_setaffinity(0, cores[:for_load])
    return ",".join(map(str, cores[-for_proxy:]))


@asynccontextmanager
async def fresh_stage():
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(600)) as http:
        with tempfile.TemporaryDirectory() as directory:
            stage = Stage(Path(directory), http)
            try:
                yield stage
            finally:
                for child in stage.children:
                    child.kill()


async def lean_engines(stage, token_delay, models=("simulated", "simulated")):
    urls = []
    for model in models:
        port = unused_port()
        stage.spawn([sys.executable, "-m", "bench.lean_engine", str(port), str(token_delay), model])
        urls.append(f"http://127.0.0.1:{port}")
        await await_service(stage, urls[-1])
    return urls


async def start(stage, name, engines, *, core=None, flags=(), patience=90, workers=1, checkout=None):
    """Lifeline has its other defaults. The routers take `flags` in place of their cheapest policy."""
    port = unused_port()
    pinning = [] if core is None else ["taskset", "-c", str(core)]
    command = _command(stage.directory, name, port, engines, flags)
    if name == "Lifeline" and (checkout is None or _has_workers(checkout)):
        command += ["--workers", workers]
    child = stage.spawn([*pinning, *map(str, command)], cwd=checkout)
    running = Running(f"http://127.0.0.1:{port}", child)
    await await_service(stage, running.url, patience)
    if name == "Lifeline":
        await eventually(lambda: child.output.count("engine features learned") >= workers * len(engines))
    return running


def _has_workers(checkout):
    """An old release is one process."""
    return b"--workers" in subprocess.check_output([*LIFELINE, "serve", "--help"], cwd=checkout)


async def await_service(stage, url, patience=90):
    body = {"model": "simulated", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}

    async def answers():
        with suppress(aiohttp.ClientError):
            async with stage.http.post(url + CHAT, json=body) as response:
                return response.status == 200

    await eventually(answers, patience)


def _command(directory, name, port, engines, flags):
    addresses, settings = [url.removeprefix("http://") for url in engines], directory / f"{port}.conf"
    if name == "Lifeline":
        return [
            *LIFELINE,
            "serve",
            "--port",
            port,
            "--admin-port",
            0,
            *(f"--backend={url}" for url in engines),
        ]
    if name == "nginx":
        settings.write_text(
            _NGINX.format(port=port, servers="".join(f"server {each};" for each in addresses))
        )
        return ["nginx", "-e", "stderr", "-p", directory, "-c", settings]
    if name == "HAProxy":
        servers = "\n".join(f"  server s{n} {each} check inter 1s" for n, each in enumerate(addresses))
        settings.write_text(_HAPROXY.format(port=port, servers=servers))
        return ["haproxy", "-db", "-f", settings]
    launch = (
        ["smg", "launch", "--backend", "vllm", "--disable-tokenizer-autoload"] if name == "SMG" else [name]
    )
    return [
        *launch,
        *("--host", "127.0.0.1", "--port", port, "--log-level", "error"),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", unused_port()),
        *(flags or ("--policy", "round_robin")),
        *("--worker-urls", *engines),
    ]
