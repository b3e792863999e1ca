"""Where the API server is, and who Lifeline is to it. Only this module imports the client library."""

import asyncio
import os
from pathlib import Path
from time import monotonic
from typing import Any

from proxy.config import ConfigError
from proxy.config.kubernetes import KubernetesSettings
from proxy.policy.evidence import NEVER

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
REREAD_AFTER = 60.0  # The kubelet replaces a token at least two minutes before it expires.
LOAD_TIMEOUT = 30.0  # A kubeconfig can name a program that fetches the token.


class Credentials:
    def __init__(self, settings: KubernetesSettings, account: Path = SERVICE_ACCOUNT) -> None:
        """Raises ConfigError."""
        try:
            import kubernetes_asyncio
        except ImportError:
            raise ConfigError(
                'kubernetes: these settings need an extra. In the source, run: pip install ".[kubernetes]"'
            ) from None
        if settings.kubeconfig is None and not os.environ.get("KUBERNETES_SERVICE_HOST"):
            raise ConfigError("kubernetes: Lifeline is not running in a pod. Set kubernetes.kubeconfig")
        self.namespace = settings.namespace or ""  # Known after the first `refresh`.
        self._library: Any = kubernetes_asyncio
        self._configuration = self._library.client.Configuration()
        self._kubeconfig = settings.kubeconfig
        self._account = account
        self._read_at = NEVER
        self._turn = asyncio.Lock()

    def new_client(self) -> Any:
        """It follows later changes of the token, but not of certificates. Raises ConfigError."""
        try:
            return self._library.client.ApiClient(self._configuration)
        except OSError as error:
            raise ConfigError(f"kubernetes: cannot use the certificates: {error.strerror}") from None

    def expire(self) -> None:
        self._read_at = NEVER

    async def refresh(self) -> None:
        """Raises ConfigError, and then keeps what it had."""
        async with self._turn:
            if monotonic() - self._read_at < REREAD_AFTER:
                return
            self._read_at = monotonic()
            fresh = self._library.client.Configuration()
            namespace = await self._load(fresh)
            # Python 3.13 demands key identifiers, which kubectl does not and many EKS clusters lack.
            # The chain, its dates and the name are still checked.
            fresh.disable_strict_ssl_verification = True
            if token := fresh.api_key.get("BearerToken"):
                fresh.api_key["BearerToken"] = token.strip()
            self.namespace = self.namespace or namespace
            vars(self._configuration).update(vars(fresh))

    async def _load(self, configuration: Any) -> str:
        """Returns the namespace that goes with the credentials."""
        config, path = self._library.config, self._kubeconfig
        try:
            if path is None:
                files = {"token_filename": self._account / "token", "cert_filename": self._account / "ca.crt"}
                config.load_incluster_config(configuration, try_refresh_token=False, **files)
                return self.namespace or (self._account / "namespace").read_text().strip()
            if not path.is_file():
                raise config.ConfigException("it is missing, or not a regular file")
            async with asyncio.timeout(LOAD_TIMEOUT):
                loader = await config.load_kube_config(str(path), None, configuration, persist_config=False)
            if not configuration.host.startswith(("https://", "http://")):
                raise config.ConfigException("its cluster's server is not a URL")
            return str(loader.current_context["context"].get("namespace") or "default")
        # The library lets anything through for a malformed file, and YAML's errors quote its lines.
        except Exception as error:  # noqa: BLE001
            is_own = isinstance(error, config.ConfigException) and not str(error).startswith("exec")
            reason = str(error).rstrip(".") if is_own else type(error).__name__
        if path is None:
            raise ConfigError(
                f"kubernetes: cannot read the service account in {self._account}: {reason}. "
                "Is automountServiceAccountToken off?"
            )
        raise ConfigError(f"kubernetes.kubeconfig: cannot use {path}: {reason}")
