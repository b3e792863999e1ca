"""The settings that decide where a request goes, and how many may wait."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from proxy.config.problems import quoted
from proxy.config.section import Section
from proxy.config.values import AnyCase, Duration, HeaderName, ModelName, PositiveDuration, parse_mapping

Policy = Literal["conversation", "least_loaded", "round_robin"]
_ModelMap = Annotated[dict[ModelName, ModelName], BeforeValidator(parse_mapping)]
_AnyJoiner = BeforeValidator(lambda value: value.replace("-", "_") if isinstance(value, str) else value)


class RoutingSettings(Section):
    policy: Annotated[Policy, AnyCase, _AnyJoiner] = "conversation"
    session_header: HeaderName = "x-session-id"
    load_factor: float = Field(1.25, ge=1, le=100)
    warm_up: Duration = 30
    aliases: _ModelMap = {}
    fallbacks: _ModelMap = {}
    fallback_after: Duration = 0
    forward_unknown: bool = False
    refresh_interval: PositiveDuration = 5
    drain_timeout: Duration = 30

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for alias, model in self.aliases.items():
            if model in self.aliases:
                raise ValueError(f"the alias {quoted(alias)} must name a model, and not an alias")
        for model, fallback in self.fallbacks.items():
            if self.aliases.get(model, model) == self.aliases.get(fallback, fallback):
                raise ValueError(f"{quoted(model)} is its own fallback")
        return self


class AdmissionSettings(Section):
    max_concurrent: int | None = Field(None, ge=1)
    max_queued: int = Field(1000, ge=0)
    queue_timeout: Duration = 60
