"""The settings for Kubernetes: which pods are backends, and what Lifeline may ask of the API server."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from proxy.config.backends import BackendSettings
from proxy.config.problems import quoted
from proxy.config.section import Section
from proxy.config.values import AnyCase, Duration, Key, ListOf, LocalPath, ModelName, PositiveDuration

_DNS_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_DNS_NAME = r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?(?:\.[a-z0-9](?:[a-z0-9-]*[a-z0-9])?)*"
_WORD = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_LABEL, _VALUE = rf"(?:{_DNS_NAME}/)?{_WORD}", rf"(?:{_WORD} *)?"
_TEST = rf" *(?:==?|!=) *{_VALUE}| *[<>] *[0-9]+| +(?:in|notin) *\( *{_VALUE}(?:, *{_VALUE})*\)"
_REQUIREMENT = re.compile(rf"! *{_LABEL}|{_LABEL}(?:{_TEST})?")
_LONGEST_SELECTOR = 4096


def _parse_selector(value: Any) -> Any:
    """As `kubectl -l` takes it, or the mapping of a Service's `selector` or a Deployment's `matchLabels`."""
    if isinstance(value, dict):
        labels = value["matchLabels"] if list(value) == ["matchLabels"] else value
        if not isinstance(labels, dict) or not all(isinstance(text, str) for text in labels.values()):
            raise ValueError("write it like app=vllm, or as lines of `label: value` with each value quoted")
        value = ",".join(f"{label}={text}" for label, text in labels.items())
    if not isinstance(value, str):
        return value
    terms = [term.strip() for term in re.split(r",(?![^()]*\))", value[:_LONGEST_SELECTOR])]
    if len(value) > _LONGEST_SELECTOR or not all(map(_REQUIREMENT.fullmatch, terms)):
        raise ValueError(
            f"{quoted(value)} is not a label selector; write it like app=vllm or app=vllm,tier in (a,b)"
        )
    return ",".join(terms)


def _parse_port(value: Any) -> int | str:
    text = str(value).strip()
    if re.fullmatch(r"[0-9]{1,5}", text) and 0 < int(text) < 65536:
        return int(text)
    if isinstance(value, str) and re.fullmatch(r"(?=.*[a-z])[a-z0-9](?:[a-z0-9-]{0,13}[a-z0-9])?", text):
        return text
    raise ValueError(f"{quoted(value)} is not a port; give a number up to 65535, or a port's name")


def _name_like(pattern: str, longest: int) -> AfterValidator:
    def check(value: str) -> str:
        name = value.strip()
        if len(name) > longest or not re.fullmatch(pattern, name):
            raise ValueError(
                f"{quoted(value)} is not a Kubernetes name; use up to {longest} small letters, digits and -"
            )
        return name

    return AfterValidator(check)


_ShortName = Annotated[str, _name_like(_DNS_LABEL, 63)]


class KubernetesSettings(Section):
    selector: Annotated[str, BeforeValidator(_parse_selector)] | None = None
    namespace: _ShortName | None = None
    port: Annotated[int | str, BeforeValidator(_parse_port)] = 8000
    scheme: Annotated[Literal["http", "https"], AnyCase] = "http"
    container: _ShortName | None = None
    api_key: Key | None = None
    api_key_file: LocalPath | None = None
    models: ListOf[ModelName] = []
    logs: bool = False
    evict: bool = False
    evict_after: Duration = 30
    events: bool = False
    leases: int = Field(0, ge=0, le=64)
    lease_name: Annotated[str, _name_like(_DNS_NAME, 250)] = "lifeline"
    lease_duration: PositiveDuration = 15 * 60
    lease_patience: PositiveDuration = 5 * 60
    pod_name: Annotated[str, _name_like(_DNS_NAME, 253)] | None = None
    pod_uid: _ShortName | None = None
    watch_timeout: Annotated[PositiveDuration, Field(ge=1)] = 30
    kubeconfig: LocalPath | None = None

    @model_validator(mode="after")
    def _check_use(self) -> Self:
        self.check_not_both("api_key", "api_key_file")
        for key in ("logs", "evict", "api_key", "api_key_file", "models"):
            if getattr(self, key) and self.selector is None:
                raise ValueError(f"{key} applies to the pods that a selector finds; set selector too")
        return self

    @property
    def needs_api(self) -> bool:
        return bool(self.selector or self.events or self.leases)

    def backend_at(self, url: str) -> BackendSettings:
        """`url` is empty for a pod that has no address yet."""
        return BackendSettings.model_construct(
            url=url, api_key=self.api_key, api_key_file=self.api_key_file, models=self.models
        )
