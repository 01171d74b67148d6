"""OpenAI's Chat Completions."""

from sideband.apis.chat.writing import ChatExchange

__all__ = ["ChatExchange"]
