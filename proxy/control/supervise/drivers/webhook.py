"""Restarts an engine by asking another service to."""

from dataclasses import asdict

import aiohttp

from proxy import __version__
from proxy.config import DriverSettings
from proxy.control.supervise.drivers.base import Driver, DriverError, Order


class WebhookDriver(Driver):
    name = "webhook"

    def __init__(self, settings: DriverSettings) -> None:
        super().__init__()
        assert settings.webhook is not None
        self.lingers = self._timeout = settings.timeout
        self._url = settings.webhook
        self._headers = settings.headers

    async def _restart(self, order: Order) -> bool:
        headers = {name: value.get_secret_value() for name, value in self._headers.items()}
        try:
            async with (
                aiohttp.ClientSession(headers={"User-Agent": f"lifeline/{__version__}"}) as session,
                session.post(
                    self._url.get_secret_value(),
                    json={"action": "restart", **asdict(order)},
                    headers={"Idempotency-Key": order.incarnation, **headers},
                    allow_redirects=False,  # A redirect would carry the headers elsewhere.
                    timeout=aiohttp.ClientTimeout(total=self._timeout),
                ) as response,
            ):
                status = response.status
        except TimeoutError:
            raise DriverError(f"the webhook did not answer in {self._timeout:g}s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # Only the type: aiohttp's messages quote the URL.
            raise DriverError(f"the webhook could not be called ({type(error).__name__})") from None
        if not 200 <= status < 300:
            raise DriverError(f"the webhook answered {status}")
        return True
