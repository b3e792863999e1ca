"""vLLM's Prometheus series: what they say about an engine, and how those of several are joined."""

import re
from contextlib import suppress
from dataclasses import dataclass

_STATS_SERIES = re.compile(
    rb"\nvllm:(prompt_tokens_total|generation_tokens_total|(?:kv|gpu)_cache_usage_perc|engine_sleep_state"
    rb"|num_requests_running)(\{[^\n]*\})? ([0-9.e+-]+)"
)
_NO_KV_CACHE = re.compile(rb'\nvllm:cache_config_info\{[^\n]*\bnum_gpu_blocks="None"')

_NAME = r"vllm:[A-Za-z0-9_:]+"
_LABEL = r'(?!__)[A-Za-z_][A-Za-z0-9_]*+="(?:[^"\\]++|\\[\\"n])*+"'  # Prometheus reserves names with __.
_NUMBER = r"[+-]?(?:(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?|Inf)|NaN"
_HEADING = re.compile(
    rf"# (?:(HELP) ({_NAME})(?: .*)?|(TYPE) ({_NAME}) (?:counter|gauge|histogram|summary|untyped))"
)
# One bad line would make Prometheus drop the whole scrape, Lifeline's own series included.
_SAMPLE = re.compile(rf"({_NAME})(?:\{{((?:{_LABEL}(?:,|(?=\}})))*+)\}})? ({_NUMBER})(?: [0-9]+)?")
_ONE_LABEL = re.compile(_LABEL)
_OWN_BACKEND_LABEL = re.compile(rf'^((?:{_LABEL},)*?)backend="')


@dataclass(frozen=True, slots=True)
class EngineStats:
    """The engine's own account of itself."""

    counters: tuple[float, ...] | None = None  # They change while it works. None without engine metrics.
    has_generated: bool = False
    asleep: bool = False
    is_running: bool = False  # It has requests in its batch.


def parse_stats(exposition: bytes) -> EngineStats:
    counters, has_generated, asleep, is_running = [], False, False, False
    for name, labels, text in _STATS_SERIES.findall(b"\n" + exposition):
        with suppress(ValueError):
            value = float(text)
            if name == b"engine_sleep_state":
                asleep |= b'sleep_state="awake"' in labels and value == 0
            elif name == b"num_requests_running":
                is_running |= value > 0
            else:
                counters.append(value)
                has_generated |= name.endswith(b"_total") and value > 0
    return EngineStats(tuple(counters) or None, has_generated, asleep, is_running)


def has_no_kv_cache(exposition: bytes) -> bool:
    return _NO_KV_CACHE.search(b"\n" + exposition) is not None


def merge(expositions: list[tuple[str | None, str]]) -> bytes:
    """Joins text expositions family by family, labelling each sample with its source's name, if given."""
    families: dict[str, tuple[dict[str, str], list[str]]] = {}
    for source, text in expositions:
        family = ""
        for line in text.replace("\r\n", "\n").split("\n"):
            if heading := _HEADING.fullmatch(line):
                family = heading[2] or heading[4]
                families.setdefault(family, ({}, []))[0].setdefault(heading[1] or heading[3], line)
            elif sample := _SAMPLE.fullmatch(line):
                name, labels, value = sample.groups("")
                if not (family and name.startswith(family)):
                    family = name
                if source is not None:
                    labels = _OWN_BACKEND_LABEL.sub(r'\1exported_backend="', labels)
                    line = f'{name}{{backend="{source}"{"," if labels else ""}{labels}}} {value}'
                if _names_each_once(line):
                    families.setdefault(family, ({}, []))[1].append(line)
    lines = (line for headings, samples in families.values() for line in (*headings.values(), *samples))
    return "".join(f"{line}\n" for line in lines).encode()


def _names_each_once(sample: str) -> bool:
    names = [label.partition("=")[0] for label in _ONE_LABEL.findall(sample)]
    return len(set(names)) == len(names)
