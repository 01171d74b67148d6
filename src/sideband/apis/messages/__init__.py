"""Anthropic's Messages."""

from sideband.apis.messages.writing import MessagesExchange

__all__ = ["MessagesExchange"]
