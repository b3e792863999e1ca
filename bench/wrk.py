"""Load from wrk, which stops by itself."""

import asyncio
import json
import re
from dataclasses import dataclass

from tests.harness.streams import CHAT

CONVERSATIONS = 64
_SCRIPT = """
local requests, sent = {}, 0
function init()
  for body in io.lines(%s) do
    requests[#requests + 1] = wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body)
  end
end
function request()
  sent = sent + 1
  return requests[sent %% #requests + 1]
end
function done(summary, latency)
  local e = summary.errors
  local errors = e.connect + e.read + e.write + e.status + e.timeout
  print("result", summary.requests, errors, latency:percentile(50))
end
"""


@dataclass(frozen=True)
class Result:
    requests: int
    median_micros: int


def chat_body(number, size, **fields):
    """Three quarters of the prompt are the system's, which all conversations share."""
    words = "The quick brown fox jumps over the lazy dog.\n" * (size // 45 + 1)
    messages = [
        {"role": "system", "content": words[: size * 3 // 4]},
        {"role": "user", "content": f"{number}: {words[: size // 4]}"},
    ]
    return json.dumps({"model": "simulated", "messages": messages, **fields})


async def run(stage, url, *, connections, seconds, threads=1, **fields):
    bodies, script = stage.directory / "bodies", stage.directory / "load.lua"
    bodies.write_text("\n".join(chat_body(number, 4096, **fields) for number in range(CONVERSATIONS)))
    script.write_text(_SCRIPT % json.dumps(str(bodies)))
    flags = f"-t{threads} -c{connections} -d{seconds}s --timeout 30s -s".split()
    wrk = await asyncio.create_subprocess_exec(
        "wrk", *flags, script, url + CHAT, stdout=asyncio.subprocess.PIPE
    )
    output = (await wrk.communicate())[0].decode()
    requests, errors, median = map(int, re.search(r"result\s+(\d+)\s+(\d+)\s+(\d+)", output).groups())
    if errors or not requests:
        raise RuntimeError(f"requests failed:\n{output}")
    return Result(requests, median)
