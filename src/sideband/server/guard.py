"""Who may use the gateway."""

import hmac
import ipaddress
from functools import lru_cache
from hashlib import sha256
from urllib.parse import urlsplit

from aiohttp import web

from sideband.errors import Forbidden, Unauthorized


class Guard:
    def __init__(self, keys: tuple[str, ...]) -> None:
        self._digests = [_digest(key) for key in keys]

    def owner(self, request: web.BaseRequest) -> str:
        """An opaque name for the request's API key; with no keys, everyone is one owner."""
        headers = request.headers
        if not self._digests:
            _check_not_a_foreign_page(headers.get("Host"), headers.get("Origin"))
            return ""
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        # Claude Code can send both, one of them left over from another provider.
        for key in bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""):
            digest = _digest(key)
            if sum([hmac.compare_digest(digest, known) for known in self._digests]):
                return digest.hex()
        raise Unauthorized(
            "Send one of this gateway's API keys as `Authorization: Bearer` or as `x-api-key`."
        )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


@lru_cache(64)
def _check_not_a_foreign_page(host: str | None, origin: str | None) -> None:
    """A page can post to loopback from its own origin, or point its own name at loopback and read too."""
    try:
        name = urlsplit(f"//{host}").hostname if host else "localhost"
    except ValueError:
        name = None
    if not name or not is_loopback(name):
        raise Forbidden("Without --api-key, the gateway answers only to a loopback name in the Host header.")
    if origin is not None and origin != f"http://{host}":
        raise Forbidden("Without --api-key, the gateway does not answer to web pages of another origin.")


def _digest(key: str) -> bytes:
    return sha256(key.encode(errors="surrogateescape")).digest()
