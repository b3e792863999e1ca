"""Anthropic's Messages API."""

from proxy.apis.messages.codec import MESSAGES

__all__ = ["MESSAGES"]
