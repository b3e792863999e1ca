"""The settings that decide who may connect: client keys and TLS."""

import hashlib
import re
import unicodedata
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from proxy.config.section import Section
from proxy.config.values import Key, ListOf, LocalPath

LONGEST_KEY_NAME = 200


def _check_variable(name: str) -> str:
    # Not echoed: the key itself is an easy thing to put here.
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("expected the name of an environment variable, without a $")
    return name


def _check_key_name(name: str) -> str:
    name = unicodedata.normalize("NFC", name.strip())
    visible = re.sub("[\u200c\u200d]", "", name)  # Persian and emoji are spelt with joiners.
    if not (visible and visible.isprintable() and len(name) <= LONGEST_KEY_NAME):
        raise ValueError(f"a key's name is one line of up to {LONGEST_KEY_NAME} printable characters")
    return name


def _check_origin(origin: str) -> str:
    origin = origin.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", origin):
        raise ValueError('write an origin like https://app.example.com, or "*" for any')
    # A browser leaves the scheme's own port out.
    return re.sub(r"^(https://.+):443$|^(http://.+):80$", r"\1\2", origin)


KeyName = Annotated[str, AfterValidator(_check_key_name)]
VariableName = Annotated[str, AfterValidator(_check_variable)]
Origin = Annotated[str, AfterValidator(_check_origin)]


class KeySettings(Section):
    name: KeyName | None = None
    key: Key | None = None
    file: LocalPath | None = None
    env: VariableName | None = None
    max_concurrent: int | None = Field(None, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_key(cls, value: Any) -> Any:
        return {"key": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        self.check_one_of("key", "file", "env")
        return self

    @property
    def client_id(self) -> str:
        """The same in every Lifeline, wherever the entry stands in the list."""
        source = self.name or self.file or self.env or (self.key and self.key.get_secret_value())
        return hashlib.sha256(str(source).encode(errors="surrogateescape")).hexdigest()[:16]


class AccessSettings(Section):
    keys: ListOf[KeySettings] = []
    lend_backend_keys: bool = False
    allow_chaining: bool = True
    cors_origins: ListOf[Origin] | None = None


class CertificateSettings(Section):
    """One side's own certificate, and the authorities that must have signed the other side's."""

    cert: LocalPath | None = None
    key: LocalPath | None = None
    ca: LocalPath | None = None

    @model_validator(mode="after")
    def _check_key(self) -> Self:
        if self.key and not self.cert:
            raise ValueError("key needs cert")
        return self


class ListenerTlsSettings(CertificateSettings):
    @model_validator(mode="after")
    def _check_ca(self) -> Self:
        if self.ca and not self.cert:
            raise ValueError("ca checks the certificates of clients, and needs cert")
        return self
