"""How far a start has come, by the lines that vLLM logs. No I/O."""

import re
from dataclasses import dataclass
from enum import StrEnum


class Phase(StrEnum):
    LAUNCHING = "launching"
    CONFIGURING = "configuring"
    STARTING_WORKERS = "starting_workers"
    LOADING_WEIGHTS = "loading_weights"  # And any download, during which vLLM logs nothing.
    PROFILING = "profiling"
    COMPILING = "compiling"
    CAPTURING_GRAPHS = "capturing_graphs"
    WARMING_UP = "warming_up"
    STARTING_SERVER = "starting_server"
    FIRST_REQUEST = "first_request"


TITLES = {
    Phase.LAUNCHING: "launching",
    Phase.CONFIGURING: "reading the model's settings",
    Phase.STARTING_WORKERS: "starting workers",
    Phase.LOADING_WEIGHTS: "loading weights",
    Phase.PROFILING: "sizing the KV cache",
    Phase.COMPILING: "compiling",
    Phase.CAPTURING_GRAPHS: "capturing CUDA graphs",
    Phase.WARMING_UP: "warming up",
    Phase.STARTING_SERVER: "starting the API server",
    Phase.FIRST_REQUEST: "answering its first request",
}
# vLLM logs the end of many steps and not their beginning, so such a line stands for the step that follows.
_PATTERNS = {
    Phase.CONFIGURING: r"non-default args: |vLLM API server version ",
    Phase.STARTING_WORKERS: r"Initializing an? (?:V\d )?LLM engine \(",
    Phase.LOADING_WEIGHTS: (
        r"Starting to load model |Loading model from scratch|Time spent downloading weights"
        r"|Loading \w+ checkpoint shards: |Loading safetensors using "
    ),
    Phase.PROFILING: (
        r"Model loading took |Loading model weights took |torch\.compile (?:took|takes) "
        r"|Profiling CUDA graph memory"
    ),
    Phase.COMPILING: (
        r"for vLLM's torch\.compile|Dynamo bytecode transform time|Compiling a graph for "
        r"|Directly load (?:AOT|the) |Warming up model for the compilation"
    ),
    Phase.CAPTURING_GRAPHS: r"Capturing (?:CUDA graph|cudagraphs|the model for CUDA graphs)",
    Phase.WARMING_UP: (
        r"KV cache size: |# (?:GPU|CPU|cuda|cpu) blocks: |Graph capturing finished|DeepGEMM warmup"
        r"|Warming up done"
    ),
    Phase.STARTING_SERVER: r"init engine \(profile, |Starting vLLM (?:API )?server|Started server process",
    Phase.FIRST_REQUEST: r"Application startup complete",
}
_PATTERN = re.compile("|".join(f"(?P<{phase}>{patterns})" for phase, patterns in _PATTERNS.items()))
_PERCENT = re.compile(r"(?<![\d.])(100|\d\d?)%(?:\|| Completed)")
_SEARCHED = 400  # The patterns come early in a line, and a line of settings can be very long.


@dataclass(frozen=True, slots=True)
class Progress:
    phase: Phase
    percent: int | None = None  # Of this phase, if it draws a progress bar.


def read_progress(line: str) -> Progress | None:
    if not (found := _PATTERN.search(line, 0, _SEARCHED)):
        return None
    percent = _PERCENT.search(line, found.start(), _SEARCHED)
    return Progress(Phase(str(found.lastgroup)), int(percent[1]) if percent else None)
