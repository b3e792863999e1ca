"""OpenAI's Responses API."""

from proxy.apis.responses.codec import RESPONSES, STORED_RESPONSES

__all__ = ["RESPONSES", "STORED_RESPONSES"]
