"""The HTTP client against servers that write raw bytes. aiohttp's client is put to the same faults."""

import asyncio
import contextlib
import datetime
import ipaddress
import re
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from benchmarks.engine_client import CLIENTS, our_client
from sideband.engines.http import MAX_BYTES
from sideband.engines.vllm import VllmStream
from sideband.errors import EngineError, SetupError
from tests.engines.harness import EOS, Collector, job, run, scripted, started
from tests.scripted.engine import event, until

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
FIRST = event({"choices": [{"token_ids": [5]}]})
LAST = event({"choices": [{"token_ids": [EOS], "finish_reason": "stop"}]})
CLOSE = None


def chunks(*parts):
    return b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in parts)


WHOLE = HEAD + chunks(FIRST, LAST, b"")


@pytest.fixture(params=CLIENTS)
def connect(request):
    return CLIENTS[request.param]


@contextlib.asynccontextmanager
async def raw(connect, *answers, login=""):
    """A client of a server that meets each request with the next list of writes, and what it was sent."""
    answers, heard, writers = list(answers), [], []

    async def serve(reader, writer):
        writers.append(writer)
        with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError), contextlib.closing(writer):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                await reader.readexactly(int(re.search(rb"Content-Length: (\d+)", head)[1]))
                heard.append((writers.index(writer), head))
                for data in answers.pop(0):
                    if data is CLOSE:
                        return
                    writer.write(data)
                    await writer.drain()
                    await asyncio.sleep(0)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        async with connect(f"http://{login}127.0.0.1:{server.sockets[0].getsockname()[1]}") as client:
            yield client, heard
        await until(lambda: all(writer.is_closing() for writer in writers))  # so none was left open


async def ids_from(client):
    listener = Collector()
    stream = VllmStream(job(), listener)
    assert await client.send("/", [b"{}"], stream) == (200, b"")
    stream.finish()
    return listener.ids


@pytest.mark.parametrize(
    "writes",
    [
        pytest.param([WHOLE[n : n + 1] for n in range(len(WHOLE))], id="byte by byte"),
        pytest.param([b"HTTP/1.1 100 Continue\r\n\r\n", WHOLE], id="after an interim answer"),
        pytest.param([b"HTTP/1.0 200 OK\r\n\r\n", FIRST, LAST, CLOSE], id="ended by closing"),
        pytest.param([HEAD, chunks(FIRST, LAST), CLOSE], id="cut after the finish"),
        pytest.param([HEAD, chunks(FIRST, LAST)], id="left open after the finish"),
        pytest.param(
            [HEAD, chunks(b'data: {"x":"', b"y" * 8_000_000, b'"}\n\n', FIRST, LAST, b"")], id="large"
        ),
    ],
)
async def test_a_whole_reply_is_read(connect, writes):
    async with raw(connect, writes) as (client, _):
        assert await ids_from(client) == [5, EOS]


@pytest.mark.parametrize(
    "writes",
    [
        pytest.param([CLOSE], id="no answer"),
        pytest.param([HEAD[:20], CLOSE], id="cut head"),
        pytest.param([HEAD, chunks(FIRST), CLOSE], id="cut body"),
        pytest.param([HEAD, chunks(FIRST, LAST)[:-12], CLOSE], id="truncated chunk"),
        pytest.param([HEAD, chunks(FIRST, b"")], id="no finish"),
        pytest.param([b"SSH-2.0-OpenSSH\r\n"], id="not HTTP"),
        pytest.param([HEAD, b"zz\r\n"], id="bad chunk size"),
        pytest.param([HEAD, chunks(b"data: \xff\x00\n\n")], id="not JSON"),
        pytest.param([HEAD, chunks(b'data: {"x":' + b"[" * 100_000 + b"\n\n")], id="deep JSON"),
        pytest.param([HEAD, *[chunks(b"y" * (MAX_BYTES // 64))] * 65], id="endless event"),
    ],
)
async def test_a_broken_reply_is_an_engine_error_and_spoils_no_other(connect, writes):
    async with raw(connect, writes, [WHOLE]) as (client, _):
        with pytest.raises(EngineError):
            await ids_from(client)
        assert await ids_from(client) == [5, EOS]


async def test_the_body_of_another_status_is_returned_and_not_streamed(connect):
    async with raw(connect, [b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 6\r\n\r\n<ht", b"ml>"]) as (
        client,
        _,
    ):
        assert await client.send("/", [b"{}"], VllmStream(job(), Collector())) == (502, b"<html>")


async def test_a_kept_connection_that_closes_as_we_write_is_replaced_once():
    async with raw(our_client, [WHOLE], [CLOSE], [WHOLE], [CLOSE], [CLOSE]) as (client, heard):
        assert await ids_from(client) == await ids_from(client)
        with pytest.raises(EngineError):
            await ids_from(client)
        assert [connection for connection, _ in heard] == [0, 0, 1, 1, 2]


async def test_a_connection_that_the_server_will_close_is_not_kept(connect):
    async with raw(connect, [WHOLE.replace(b"OK", b"OK\r\nConnection: close")], [WHOLE]) as (client, heard):
        assert await ids_from(client) == await ids_from(client)
        assert [connection for connection, _ in heard] == [0, 1]


async def test_a_login_in_the_url_is_sent_and_not_shown():
    async with raw(our_client, [WHOLE], login="me:p%40ss@") as (client, heard):
        await ids_from(client)
        assert b"Authorization: Basic bWU6cEBzcw==\r\n" in heard[0][1]
        assert "@" not in client.url


def write_certificate(path):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + private)


async def test_https_works_only_with_a_trusted_certificate(tmp_path, monkeypatch):
    write_certificate(path := tmp_path / "engine.pem")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(path)
    async with scripted("sglang", tls=tls) as server:
        with pytest.raises(SetupError, match="CERTIFICATE_VERIFY_FAILED"):
            async with started(server.spec):
                pass
        monkeypatch.setenv("SSL_CERT_FILE", str(path))
        async with started(server.spec) as engine:
            server.reply(5, 0.01, 6)
            assert (await run(engine, job()))[0] == [5, 6, EOS]
