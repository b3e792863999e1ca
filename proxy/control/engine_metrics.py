"""The engines' own `vllm:` series, so that dashboards made for vLLM keep working behind Lifeline."""

import asyncio
import re

from proxy.engine.client import EngineClient, NoReplyError
from proxy.link.backend import Backend
from proxy.link.fleet import Fleet
from proxy.policy.state import UP

SCRAPE_TIMEOUT = 2.0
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


class EngineMetrics:
    def __init__(self, fleet: Fleet, client: EngineClient) -> None:
        self._fleet = fleet
        self._client = client

    async def render(self, authorization: str | None) -> bytes:
        """Asks with the scraper's own credentials: the probe key is never lent."""
        if authorization and not (authorization.isascii() and authorization.isprintable()):
            authorization = None
        # Several engines that others start are scraped directly, and would be counted twice.
        several = len(self._fleet.backends) > 1
        sources = [b for b in self._fleet.backends if b.state in UP and (b.supervised or not several)]
        texts = await asyncio.gather(*(self._scrape(backend, authorization) for backend in sources))
        return merge(
            [(backend.name if several else None, text) for backend, text in zip(sources, texts, strict=True)]
        )

    async def _scrape(self, backend: Backend, authorization: str | None) -> str:
        try:
            reply = await self._client.ask_as(authorization, backend, "/metrics", SCRAPE_TIMEOUT, None)
        except NoReplyError:
            return ""
        return reply.body.decode(errors="replace") if reply.status == 200 else ""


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
