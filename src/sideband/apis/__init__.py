"""The wire APIs: JSON to a `Request`, and events to JSON. No tokens and no I/O."""

from collections.abc import Callable

from sideband.apis.chat import ChatExchange
from sideband.apis.exchange import Exchange
from sideband.apis.messages import MessagesExchange
from sideband.apis.responses import ResponsesExchange

APIS: dict[str, Callable[[bytes], Exchange]] = {
    api.name: api for api in (ChatExchange, MessagesExchange, ResponsesExchange)
}
