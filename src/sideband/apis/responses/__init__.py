"""OpenAI's Responses."""

from sideband.apis.responses.exchange import ResponsesExchange
from sideband.apis.responses.stored import input_items, response_of

__all__ = ["ResponsesExchange", "input_items", "response_of"]
