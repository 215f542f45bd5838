"""The outbound HTTP client: SSRF protection, request encoding, response limits and connection reuse."""

import asyncio
import gzip
import ipaddress
import socket
import ssl
import threading
from contextlib import ExitStack, asynccontextmanager

import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.stack import wait_until
from tocsin_runtime.outbound import (
    LOOPBACK_NETWORKS,
    ConnectError,
    NoResponseError,
    OutboundHttpClient,
    RequestBlockedError,
    is_address_allowed,
)
from tocsin_runtime.outbound.client import compute_connect_timeout

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


@asynccontextmanager
async def run_raw_server(*replies, then_close=False, tls=None):
    """Run a server that sends the next of `replies` for each request.

    Yield the server's port, and a list that collects the request line and headers of each request.
    """
    request_heads, writers, script = [], [], list(replies)

    async def serve(reader, writer):
        writers.append(writer)
        try:
            while True:
                request_heads.append((len(writers), (await reader.readuntil(b"\r\n\r\n")).decode()))
                writer.write(script.pop(0))
                if then_close:
                    break
        except asyncio.IncompleteReadError, OSError:
            pass
        writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls)
    try:
        yield server.sockets[0].getsockname()[1], request_heads
    finally:
        server.close()
        for writer in writers:
            writer.transport.abort()


PRIVATE_ADDRESSES = """0.0.0.0
10.1.2.3 100.64.0.1 127.0.0.1 127.9.9.9 168.63.129.16 169.254.169.254 172.16.0.1 192.0.0.8
192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::7f00:1 ::ffff:10.0.0.1 64:ff9b::a00:1
64:ff9b:1::1 2001::1 2001:db8::1 2002:a00:1:: fc00::1 fd00:ec2::254 fe80::1%lo fec0::1 ff02::1"""


@pytest.mark.parametrize("address", PRIVATE_ADDRESSES.split())
def test_private_address_is_not_allowed(address):
    assert not is_address_allowed(address)


@pytest.mark.parametrize("address", ["8.8.8.8", "172.32.0.1", "2606:4700::1111", "::ffff:8.8.8.8"])
def test_public_address_is_allowed(address):
    assert is_address_allowed(address)


@settings(derandomize=True, max_examples=200)
@given(st.ip_addresses(v=4))
def test_allowed_network_applies_to_ipv4_and_mapped_ipv6(ip):
    network = ipaddress.ip_network("10.0.0.0/8")
    expected = ip in network or is_address_allowed(str(ip))
    assert is_address_allowed(str(ip), [network]) == is_address_allowed(f"::ffff:{ip}", [network]) == expected


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433", "0x7f.1", "127.1"]
)
async def test_loopback_is_blocked_in_every_notation(host):
    guarded = OutboundHttpClient()
    async with run_raw_server(OK) as (port, request_heads):
        with pytest.raises(RequestBlockedError):
            await guarded.request("GET", f"http://{host}:{port}/")
        with pytest.raises(RequestBlockedError):
            await guarded.connect_socket(host.strip("[]"), port)
    await guarded.close()
    assert not request_heads


@pytest.mark.parametrize(
    "url",
    [
        "",
        "hook",
        "ftp://localhost/",
        "http://",
        "http:///localhost",
        "http://[::1",
        "http://localhost:99999/",
    ],
)
async def test_malformed_url_is_rejected(outbound, url):
    with pytest.raises(RequestBlockedError, match="URL"):
        await outbound.request("GET", url)


@pytest.mark.parametrize(
    "headers", [{"A": "b\r\nExtra: 1"}, {"A: b": ""}, {"Content-length": "9"}, {"Host": "b"}, {"A": "ü"}]
)
async def test_header_and_url_injection_is_prevented(outbound, headers):
    async with run_raw_server(OK) as (port, request_heads):
        with pytest.raises(RequestBlockedError, match="header"):
            await outbound.request("GET", f"http://127.0.0.1:{port}/", headers=headers)
        await outbound.request("GET", f"http://127.0.0.1:{port}/a b\r\nExtra: 1")
    [(_, head)] = request_heads
    assert "\nExtra" not in head and head.startswith("GET /a%20b")


async def test_signed_url_is_not_normalized(outbound):
    target = "/a%2Fb/%7Ec?sp=%2Ftriggers%2Fmanual%2Frun&sig=x%2By%3D&at=10%3A00"
    async with run_raw_server(OK) as (port, request_heads):
        await outbound.request("GET", f"http://ana:p%40ss@127.0.0.1:{port}{target}#part")
    assert request_heads[0][1].startswith(f"GET {target} HTTP/1.1\r\n")
    assert "Authorization: Basic YW5hOnBAc3M=\r\n" in request_heads[0][1]


async def test_redirects_cookies_and_proxy_variables_are_ignored(outbound, monkeypatch):
    redirect = b"HTTP/1.1 302 Found\r\nLocation: /b\r\nSet-Cookie: a=b\r\nContent-Length: 0\r\n\r\n"
    async with run_raw_server(redirect, OK) as (port, request_heads), run_raw_server(OK) as (proxy, proxied):
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy}")
        monkeypatch.setenv("no_proxy", "")
        first = await outbound.request("GET", f"http://localhost:{port}/a")
        await outbound.request("GET", f"http://localhost:{port}/a")
    assert (first.status, first.headers["location"]) == (302, "/b")
    assert [(connection, head[:6]) for connection, head in request_heads] == [(1, "GET /a")] * 2
    assert "cookie" not in request_heads[1][1].lower() and not proxied


@pytest.mark.parametrize(
    ("reply", "body", "is_complete"),
    [
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n0\r\n\r\n", b"ok", True),
        (b"HTTP/1.0 200 OK\r\n\r\nok", b"ok", True),
        (b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + OK, b"ok", True),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\n0123456789", b"0123456789", True),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 11\r\n\r\n0123456789a", b"0123456789", False),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n", b"", False),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", b"", False),
    ],
)
async def test_response_body_is_truncated_at_limit(outbound, reply, body, is_complete):
    async with run_raw_server(reply, then_close=True) as (port, _):
        response = await outbound.request("GET", f"http://127.0.0.1:{port}/", limit=10)
    assert (response.status, response.body, response.is_complete) == (200, body, is_complete)


async def test_body_timeout_returns_status_and_closes_connection(outbound):
    async with run_raw_server(b"HTTP/1.1 202 Accepted\r\nContent-Length: 9\r\n\r\n", OK) as (
        port,
        request_heads,
    ):
        slow = await outbound.request("GET", f"http://127.0.0.1:{port}/", timeout=0.3)
        later = await outbound.request("GET", f"http://127.0.0.1:{port}/")
    assert (slow.status, slow.is_complete, later.body) == (202, False, b"ok")
    assert [connection for connection, _ in request_heads] == [1, 2]


@pytest.mark.parametrize(
    "reply", [b"", b"220 mail.test ESMTP\r\n", b"HTTP/1.1 200 OK\r\nA: " + b"a" * 200_000], ids=range(3)
)
async def test_invalid_response_error_omits_url_path(outbound, reply):
    async with run_raw_server(reply, then_close=True) as (port, _):
        with pytest.raises(NoResponseError) as raised:
            await outbound.request("GET", f"http://127.0.0.1:{port}/secret")
    assert "secret" not in str(raised.value)


@settings(derandomize=True)
@given(st.floats(0.01, 600))
def test_connect_timeout_is_about_a_third_of_the_timeout(timeout):
    assert 0.28 < compute_connect_timeout(timeout) / timeout < 0.34


async def test_tls_handshake_timeout_is_connect_error(outbound):
    async with run_raw_server() as (port, _):
        with pytest.raises(ConnectError, match="timed out"):
            await outbound.request("POST", f"https://127.0.0.1:{port}/", timeout=1.4)


async def test_certificate_issuer_and_hostname_are_verified(outbound):
    authority, client_context = trustme.CA(), ssl.create_default_context()
    certificate = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(certificate)
    authority.configure_trust(client_context)
    trusting_client = OutboundHttpClient(LOOPBACK_NETWORKS, client_context)
    async with run_raw_server(OK, tls=certificate) as (port, request_heads):
        for client, host in [(outbound, "localhost"), (trusting_client, "127.0.0.1")]:
            with pytest.raises(ConnectError, match="certificate is not trusted"):
                await client.request("GET", f"https://{host}:{port}/")
        assert not request_heads
        assert (await trusting_client.request("GET", f"https://localhost:{port}/")).body == b"ok"
    await trusting_client.close()


async def test_caller_header_overrides_default(outbound):
    async with run_raw_server(OK) as (port, request_heads):
        await outbound.request("GET", f"http://127.0.0.1:{port}", headers={"accept": "text/csv"})
    assert request_heads[0][1].startswith("GET / HTTP/1.1\r\n")
    assert f"\r\nHost: 127.0.0.1:{port}\r\n" in request_heads[0][1]
    assert "text/csv" in request_heads[0][1] and "*/*" not in request_heads[0][1]


@pytest.mark.parametrize(("size", "is_complete"), [(5000, True), (1_000_000, False)])
async def test_compressed_response_is_decompressed_up_to_limit(outbound, size, is_complete):
    body = gzip.compress(b"a" * size)
    reply = b"HTTP/1.0 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    async with run_raw_server(reply, then_close=True) as (port, _):
        response = await outbound.request("GET", f"http://127.0.0.1:{port}/", limit=5000)
    assert (response.body, response.is_complete) == (b"a" * 5000, is_complete)
    assert "content-length" not in response.headers


@pytest.mark.parametrize("reply", [OK, b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"])
async def test_connection_is_reused_after_a_body_of_known_length(outbound, reply):
    async with run_raw_server(*[reply] * 20) as (port, request_heads):
        for _ in range(20):
            assert (await outbound.request("GET", f"http://127.0.0.1:{port}/")).is_complete
    # A request can start just before the previous connection returns to the pool.
    assert len({connection for connection, _ in request_heads}) <= 5


@pytest.mark.parametrize(
    "first", [OK + OK, OK + b"HTTP/1.1 5", OK.replace(b"OK", b"OK\r\nConnection: close")]
)
async def test_extra_response_bytes_do_not_affect_next_request(outbound, first):
    async with run_raw_server(first, b"HTTP/1.1 204 No Content\r\n\r\n") as (port, _):
        replies = [await outbound.request("GET", f"http://127.0.0.1:{port}/") for _ in range(2)]
    assert [(reply.status, reply.body) for reply in replies] == [(200, b"ok"), (204, b"")]


async def test_cancelled_request_connection_is_not_reused(outbound):
    async with run_raw_server(b"", OK) as (port, request_heads):
        call = asyncio.create_task(outbound.request("GET", f"http://127.0.0.1:{port}/"))
        while not request_heads:
            await asyncio.sleep(0.001)
        call.cancel()
        assert (await outbound.request("GET", f"http://127.0.0.1:{port}/")).body == b"ok"
    assert [connection for connection, _ in request_heads] == [1, 2]


@pytest.fixture
def dns_records(monkeypatch):
    """Return the addresses of each host, which replace the system's resolver for Python code only."""
    records = {}

    def resolve(host, port, *_):
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port)) for address in records[host]]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return records


async def test_client_connects_only_to_the_checked_address(dns_records):
    # The system's resolver would return 127.0.0.1, where the server listens.
    dns_records["localhost"] = ["127.0.0.1", "127.0.0.2"]
    client = OutboundHttpClient(["127.0.0.2"])
    async with run_raw_server(OK) as (port, request_heads):
        for host in ("localhost", "LocalHost"):
            with pytest.raises(ConnectError, match="connection refused"):
                await client.request("GET", f"http://{host}:{port}/")
    assert not request_heads


async def test_request_fails_over_to_reachable_address(outbound, dns_records):
    dns_records["localhost"] = ["127.0.0.2", "127.0.0.1"]
    async with run_raw_server(OK) as (port, request_heads):
        assert (await outbound.request("POST", f"http://localhost:{port}/")).body == b"ok"
    assert len(request_heads) == 1


async def test_failover_for_a_closed_port_does_not_affect_other_ports(outbound, dns_records, monkeypatch):
    dns_records["localhost"] = ["127.0.0.2", "127.0.0.1"]
    resolve_host, is_blocked, is_released = socket.getaddrinfo, threading.Event(), threading.Event()

    def resolve_with_blocking(host, port, *arguments):
        if port == closed_port:
            is_blocked.set()
            is_released.wait()
        return resolve_host(host, port, *arguments)

    async with run_raw_server(OK) as (port, _):
        with ExitStack() as stack:
            # A socket that is bound but not listening refuses connections.
            first, second, third = (stack.enter_context(socket.socket()) for _ in range(3))
            first.bind(("127.0.0.1", 0))
            closed_port = first.getsockname()[1]
            second.bind(("127.0.0.2", closed_port))
            third.bind(("127.0.0.2", port))
            stack.callback(is_released.set)
            monkeypatch.setattr(socket, "getaddrinfo", resolve_with_blocking)
            failing_request = asyncio.create_task(outbound.request("GET", f"http://localhost:{closed_port}/"))
            await wait_until(is_blocked.is_set)
            assert (await outbound.request("GET", f"http://localhost:{port}/")).body == b"ok"
            is_released.set()
            with pytest.raises(ConnectError):
                await failing_request


async def test_connect_error_refreshes_dns_record(outbound, dns_records):
    dns_records["localhost"] = ["127.0.0.2"]
    async with run_raw_server(OK) as (port, _):
        with pytest.raises(ConnectError):
            await outbound.request("GET", f"http://localhost:{port}/")
        dns_records["localhost"] = ["127.0.0.1"]
        assert (await outbound.request("GET", f"http://localhost:{port}/")).body == b"ok"


async def test_many_hosts_share_few_clients(outbound, dns_records):
    dns_records |= {f"host-{index}.localhost": ["127.0.0.1"] for index in range(80)}
    async with run_raw_server(*[OK] * 80) as (port, request_heads):
        await asyncio.gather(*(outbound.request("GET", f"http://{host}:{port}/") for host in dns_records))
    [pool] = outbound._pools.values()
    assert len(request_heads) == 80 and len(set(pool._clients.values())) <= 10


async def test_request_on_reused_connection_is_not_resent(outbound):
    request_count = 0

    async def respond_once_then_close(reader, writer):
        nonlocal request_count
        for reply in (OK, b""):
            await reader.readuntil(b"\r\n\r\n")
            request_count += 1
            writer.write(reply)
        writer.close()

    async with await asyncio.start_server(respond_once_then_close, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
        await outbound.request("POST", url)
        with pytest.raises(NoResponseError):
            await outbound.request("POST", url)
    assert request_count == 2


async def test_response_timeout_is_no_response_error(outbound):
    async with run_raw_server(b"") as (port, request_heads):
        with pytest.raises(NoResponseError, match="timeout"):
            await outbound.request("POST", f"http://127.0.0.1:{port}/", timeout=0.5)
    assert "Content-Length: 0\r\n" in request_heads[0][1]


async def test_non_ascii_response_headers_are_omitted(outbound):
    reply = b"HTTP/1.1 204 OK\r\nA: \xc3\xbc\r\nB: \xff\r\nRetry-After: 1\r\n\r\n"
    async with run_raw_server(reply) as (port, _):
        response = await outbound.request("GET", f"http://127.0.0.1:{port}/")
    assert dict(response.headers) == {"retry-after": "1"} and response.headers.get("B") is None


async def test_private_authority_in_ssl_cert_file_is_trusted(outbound, monkeypatch, tmp_path):
    authority, certificate = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(certificate)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    async with run_raw_server(OK, tls=certificate) as (port, _):
        assert (await outbound.request("GET", f"https://localhost:{port}/")).body == b"ok"
