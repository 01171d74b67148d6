"""What a reply leaves behind for the next turn, sealed so that only the conversation opens it.

A record's name and key are derived separately from a secret that the conversation carries, within a
scope that covers the API key and the model. Records are a cache: no failure here fails a request.
"""

import logging
import os
import time
from collections.abc import Sequence
from hashlib import blake2b
from typing import TypeVar

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import Struct

from sideband.cache import MIB, Cache
from sideband.codec.assembler import Sampled
from sideband.conversation import Message
from sideband.errors import StoreError
from sideband.store.store import Store

log = logging.getLogger("sideband")
_NONCE_BYTES = 12
_WARN_SECONDS = 10
T = TypeVar("T")


class Origin(Struct, frozen=True):
    """Digests of the request that a turn answered."""

    count: int  # of its messages
    history: bytes
    tools: bytes
    settings: bytes
    noticed: bool  # its prompt held a notice that later prompts leave out


class Record(Struct, frozen=True):
    """Its size is that of its own turn, since a cold request reads the record of every turn."""

    turn: Message  # as the client was given it
    sampled: Sampled | None  # None if a limit or a stop string cut the turn
    replica: str | None
    origin: Origin


class Outline(Struct, frozen=True):
    """Digests of a prompt's parts: enough to say later where another prompt leaves it.

    It grows with the conversation, so it is filed beside the record and read only to explain a miss.
    """

    messages: list[bytes]
    blocks: list[tuple[bytes, bytes]]  # each one's key and digest


_RECORD = msgspec.msgpack.Decoder(Record)
_OUTLINE = msgspec.msgpack.Decoder(Outline)


class Records:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._recent: Cache[tuple[bytes, bytes], bytes] = Cache(32 * MIB)
        self._warned_at = -float(_WARN_SECONDS)

    async def write(self, scope: bytes, handle: str, digest: bytes, record: Record, outline: Outline) -> None:
        """File both under the handle, and the handle under `digest` for clients that lose handles."""
        sealed = [_seal(scope, digest, handle.encode())]
        for secret, value in (handle.encode(), record), (_outline_secret(handle), outline):
            data = msgspec.msgpack.encode(value)
            self._recent.put((scope, secret), data, len(data))
            sealed.append(_seal(scope, secret, data))
        try:
            await self._store.remember(sealed)
        except StoreError as error:
            self._warn(error)

    async def handles(self, scope: bytes, digests: Sequence[bytes]) -> list[list[str]]:
        return [[value.decode() for value in values] for values in await self._open(scope, digests)]

    async def read(self, scope: bytes, handles: Sequence[str], stored: bool) -> dict[str, Record]:
        """With `stored`, records that are in memory are read from the store too, which keeps them there."""
        found = await self._fetch(scope, [handle.encode() for handle in handles], stored)
        return {s.decode(): record for s, data in found.items() if (record := _parse(_RECORD, data))}

    async def outline(self, scope: bytes, handle: str) -> Outline | None:
        secret = _outline_secret(handle)
        return _parse(_OUTLINE, (await self._fetch(scope, [secret], stored=False))[secret])

    async def _fetch(self, scope: bytes, secrets: list[bytes], stored: bool) -> dict[bytes, bytes | None]:
        found = {secret: self._recent.get((scope, secret)) for secret in secrets}
        wanted = [secret for secret, data in found.items() if stored or data is None]
        for secret, values in zip(wanted, await self._open(scope, wanted), strict=True):
            found[secret] = values[0] if values else found[secret]
        return found

    async def _open(self, scope: bytes, secrets: Sequence[bytes]) -> list[list[bytes]]:
        if not secrets:
            return []
        try:
            found = await self._store.recall([_derive(scope, secret, b"name") for secret in secrets])
        except StoreError as error:
            self._warn(error)
            return [[] for _ in secrets]
        return [
            [data for value in values if (data := _unseal(scope, secret, value))]
            for secret, values in zip(secrets, found, strict=True)
        ]

    def _warn(self, error: StoreError) -> None:
        if time.monotonic() - self._warned_at >= _WARN_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("Replay records are unavailable, so some turns will miss the cache: %s", error.cause)


def _outline_secret(handle: str) -> bytes:
    return b"outline " + handle.encode()


def _derive(scope: bytes, secret: bytes, purpose: bytes) -> bytes:
    return blake2b(secret, key=scope, person=purpose, digest_size=16).digest()


def _seal(scope: bytes, secret: bytes, data: bytes) -> tuple[bytes, bytes]:
    nonce = os.urandom(_NONCE_BYTES)
    sealed = AESGCM(_derive(scope, secret, b"key")).encrypt(nonce, data, None)
    return _derive(scope, secret, b"name"), nonce + sealed


def _unseal(scope: bytes, secret: bytes, value: bytes) -> bytes | None:
    try:
        return AESGCM(_derive(scope, secret, b"key")).decrypt(
            value[:_NONCE_BYTES], value[_NONCE_BYTES:], None
        )
    except (InvalidTag, ValueError):
        return None


def _parse(decoder: msgspec.msgpack.Decoder[T], data: bytes | None) -> T | None:
    try:
        return decoder.decode(data) if data else None
    except msgspec.DecodeError:  # written by another version
        return None
