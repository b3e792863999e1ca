"""OpenAI's chat completions API."""

from proxy.apis.chat.codec import CHAT
from proxy.apis.chat.request import ChatRequest

__all__ = ["CHAT", "ChatRequest"]
