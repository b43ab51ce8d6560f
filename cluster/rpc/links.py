"""The real network: one outgoing link per peer and lane, on the port that also serves clients.

A link opens with a WebSocket handshake, and then becomes a `FrameStream`.
With a cluster secret, both ends prove that they know it before any frame is read, without sending it.
A link lasts only as long as the secret that it was opened with is accepted.
"""

import asyncio
import hmac
import logging
import secrets
import ssl
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from socket import AF_INET, AF_INET6

import aiohttp
from aiohttp import web
from yarl import URL

from cluster.rpc.resolver import Resolver
from cluster.rpc.streams import FrameStream
from cluster.tasks import Tasks

log = logging.getLogger(__name__)

PATH = "/internal/peer"
PROTOCOL = "kvstore.2"
CHALLENGE = "KV-Peer-Challenge"
PROOF = "KV-Peer-Proof"

BACKLOG_BYTES = 32 << 20
CONNECT_TIMEOUT_S = 2.0
RESOLVE_TIMEOUT_S = 1.0
RECONNECT_PAUSE_S = 0.05
LINGER_S = 5.0  # For a link that has been replaced to deliver what was written to it.
LINKS_MAX = 4096
CHALLENGES_MAX = 4096
_AT = " at "  # As in "kv.example.com:7001 at 10.0.0.2", which is one of the IP addresses of a name.

_transport: ContextVar[asyncio.Transport | None] = ContextVar("transport")  # Of the task's last request.


async def _note_transport(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    response = await send(request)
    _transport.set(response.connection.transport if response.connection else None)
    return response


class _Link:
    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.frames: deque[bytes] = deque()  # They wait for the handshake.
        self.backlog_bytes = 0
        self.stream: FrameStream | None = None
        self.secret: bytes | None = None  # The one that the peer has proved.
        self.former: _Link | None = None  # The link that this one replaces, which serves until it is open.
        self.is_tried = asyncio.Event()

    def end_attempt(self) -> None:
        """The handshake has succeeded or failed. Either way, the former link gets no more frames."""
        if self.former:
            self.former.retire()
        self.former = None
        self.is_tried.set()

    def retire(self) -> None:
        asyncio.get_running_loop().call_later(LINGER_S, self.task.cancel)


class WebSocketNetwork:
    def __init__(
        self, *, cluster_secrets: Sequence[str], tls: ssl.SSLContext | None, frame_bytes_max: int
    ) -> None:
        self.allows_open_peers = False
        self._frame_bytes_max = frame_bytes_max
        self._tasks = Tasks()
        self._closed = False
        self._links: dict[tuple[str, bool], _Link] = {}
        self._incoming: dict[int, tuple[web.BaseRequest, bytes | None]] = {}  # With the proven secret.
        self._challenges: dict[str, None] = {}
        self.refusals: dict[str, str] = {}  # By address: why the last link was refused.
        # Without a DNS cache, a name is resolved at each connection.
        self._resolver = Resolver()
        connector = aiohttp.TCPConnector(
            limit=0, resolver=self._resolver, use_dns_cache=False, force_close=True
        )
        self._session = aiohttp.ClientSession(connector=connector, middlewares=[_note_transport])
        self.use(cluster_secrets, tls)

    def use(self, cluster_secrets: Sequence[str], tls: ssl.SSLContext | None) -> None:
        """Ends the incoming links of a withdrawn secret, and replaces all outgoing ones without a loss."""
        self._secrets = [secret.encode() for secret in cluster_secrets]
        self._tls = tls
        for request, secret in self._incoming.values():
            if request.transport and not self._accepts(secret):
                request.transport.abort()
        replaced, self._links = self._links, {}
        for (address, bulk), link in replaced.items():
            new = self._open(address, bulk)
            new.frames, link.frames = link.frames, new.frames
            new.backlog_bytes = sum(map(len, new.frames))
            serving = link.former or link
            if serving.stream and self._accepts(serving.secret):
                new.former, link.former = serving, None
            if link is not new.former:
                link.end_attempt()
                link.retire()

    async def wait_replaced(self) -> None:
        """Until no link from before the last `use` gets frames. The handshake's time-outs bound it."""
        for link in [link for link in self._links.values() if link.former]:
            await link.is_tried.wait()

    async def resolve(self, addresses: Sequence[str]) -> dict[str, list[list[str]]]:
        """For each address, an endpoint for every IP address of its host, in one list for each IP version."""
        return dict(zip(addresses, await asyncio.gather(*map(self._endpoints, addresses)), strict=True))

    async def _endpoints(self, address: str) -> list[list[str]]:
        try:
            host = URL(f"//{address}").raw_host or ""
            async with asyncio.timeout(RESOLVE_TIMEOUT_S):
                found = await self._resolver.resolve(host)
        except (OSError, ValueError):
            return [[address]]  # A call to it fails, and that says why.
        families = [
            [
                address if it["host"] == host else f"{address}{_AT}{it['host']}"
                for it in found
                if it["family"] == family
            ]
            for family in (AF_INET, AF_INET6)
        ]
        return list(filter(None, families))

    def _accepts(self, secret: bytes | None) -> bool:
        return secret in self._secrets if secret else not self._secrets or self.allows_open_peers

    def _open(self, address: str, bulk: bool) -> _Link:
        link = self._links[address, bulk] = _Link()
        link.task = self._tasks.spawn(self._run_link(address, bulk, link))
        return link

    def attach(self, receive: Callable[[bytes], None], lost: Callable[[str, str], None]) -> None:
        self._receive, self._lost = receive, lost

    def send(self, address: str, bulk: bool, frame: bytes) -> bool:
        link = self._links.get((address, bulk))
        if link is None:
            if self._closed or len(self._links) >= LINKS_MAX:
                return False
            link = self._open(address, bulk)
        if link.former and link.former.stream:
            link = link.former
        if (link.stream or link).backlog_bytes > BACKLOG_BYTES:
            return False
        if link.stream:
            link.stream.send(frame)
            return True
        link.frames.append(frame)
        link.backlog_bytes += len(frame)
        return True

    def hang_up(self) -> None:
        """End the incoming links, which an HTTP server that shuts down would wait for."""
        for request, _ in self._incoming.values():
            if request.transport:
                request.transport.abort()

    async def close(self) -> None:
        self._closed = True
        await self._tasks.close()
        await self._session.close()

    async def accept(
        self, request: web.BaseRequest, on_proven: Callable[[], None] = lambda: None
    ) -> web.StreamResponse:
        """Serve a peer's connection until it closes."""
        if request.headers.get("Upgrade", "").lower() != "websocket":
            return web.Response(status=204, headers={CHALLENGE: self._new_challenge()})
        is_open = not self._secrets or (self.allows_open_peers and PROOF not in request.headers)
        secret = None if is_open else self._secret_of_caller(request)
        if not (is_open or secret):
            return web.Response(status=401, text="wrong cluster secret")
        # By the caller's secret, so that the link depends on no other.
        proof = _proof("server", request.headers[CHALLENGE], secret) if secret else ""
        socket = web.WebSocketResponse(protocols=[PROTOCOL], compress=False, autoping=False, timeout=0.1)
        if socket.can_prepare(request).protocol != PROTOCOL:
            return web.Response(status=400, text=f"this node speaks only the peer protocol {PROTOCOL}")
        on_proven()
        self._incoming[id(request)] = request, secret
        try:
            await socket.prepare(request)
            if request.transport:
                stream = FrameStream(request.transport, self._receive, self._frame_bytes_max)
                await socket.send_str(proof)
                await stream.run(speaks_first=False)
        except (ValueError, OSError) as error:
            log.debug("closed a peer link from %s: %r", request.remote, error)
        finally:
            del self._incoming[id(request)]
        return socket if socket.prepared else web.Response(status=400)  # The caller hung up first.

    def _new_challenge(self) -> str:
        if len(self._challenges) >= CHALLENGES_MAX:
            del self._challenges[next(iter(self._challenges))]
        challenge = secrets.token_hex(16)
        self._challenges[challenge] = None
        return challenge

    def _secret_of_caller(self, request: web.BaseRequest) -> bytes | None:
        """The secret that the caller has proved, if any. Each challenge is good once."""
        both = request.headers.get(CHALLENGE, "")
        challenge = both.partition(".")[0]
        if challenge not in self._challenges:
            return None
        del self._challenges[challenge]
        return self._secret_behind("client", both, request.headers.get(PROOF, ""))

    def _secret_behind(self, role: str, challenge: str, proof: object) -> bytes | None:
        if not (isinstance(proof, str) and proof.isascii()):
            return None
        proven = (it for it in self._secrets if hmac.compare_digest(proof, _proof(role, challenge, it)))
        return next(proven, None)

    async def _run_link(self, address: str, bulk: bool, link: _Link) -> None:
        cause = "the connection closed"
        try:
            await self._connect_and_send(address, link)
        except aiohttp.WSServerHandshakeError as error:
            cause = "it has another cluster secret" if error.status == 401 else "it refused the peer protocol"
            self._warn_once(address, cause)
        except (aiohttp.ClientSSLError, PermissionError) as error:
            cause = str(error)
            self._warn_once(address, cause)
        except aiohttp.ClientConnectorDNSError:
            cause = "its name cannot be resolved"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            cause = "no connection" if isinstance(error, OSError) else type(error).__name__
        link.end_attempt()
        if self._links.get((address, bulk)) is not link:  # It has been replaced.
            return
        link.frames.clear()
        link.backlog_bytes = 0
        self._lost(address, cause)
        await asyncio.sleep(RECONNECT_PAUSE_S)
        if self._links.get((address, bulk)) is link:
            del self._links[address, bulk]
        for frame in link.frames:
            self.send(address, bulk, frame)

    async def _connect_and_send(self, address: str, link: _Link) -> None:
        named, _, ip = address.partition(_AT)
        url = URL(f"{'https' if self._tls else 'http'}://{named}{PATH}")
        name = url.raw_host if ip and self._tls else None  # The certificate is checked against the name.
        url = url.with_host(ip) if ip else url
        headers = {}
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            if self._secrets:
                async with self._session.get(
                    url, ssl=self._tls or True, server_hostname=name, allow_redirects=False
                ) as response:
                    both = f"{response.headers.get(CHALLENGE)}.{secrets.token_hex(16)}"
                headers = {CHALLENGE: both, PROOF: _proof("client", both, self._secrets[0])}
            socket = await self._session.ws_connect(
                url,
                protocols=[PROTOCOL],
                headers=headers,
                ssl=self._tls or True,
                server_hostname=name,
                autoping=False,
                timeout=aiohttp.ClientWSTimeout(ws_close=0.1),
            )
        try:
            proof = (await socket.receive(CONNECT_TIMEOUT_S)).data
            is_open = not headers or (self.allows_open_peers and proof == "")
            link.secret = None if is_open else self._secret_behind("server", headers[CHALLENGE], proof)
            if not (is_open or link.secret):
                raise PermissionError("it did not prove the cluster secret")
            self.refusals.pop(address, None)
            link.end_attempt()
            if (transport := _transport.get()) and not transport.is_closing():
                await self._run_stream(FrameStream(transport, self._receive, 0), link)
        finally:
            with suppress(TimeoutError):
                async with asyncio.timeout(0.2):  # A frozen peer would never take the closing frame.
                    await socket.close()

    async def _run_stream(self, stream: FrameStream, link: _Link) -> None:
        while link.frames:
            stream.send(link.frames.popleft())
        link.stream = stream
        try:
            await stream.run(speaks_first=True)
        finally:
            link.stream = None

    def _warn_once(self, address: str, cause: str) -> None:
        if self.refusals.get(address) != cause and len(self.refusals) < LINKS_MAX:
            self.refusals[address] = cause
            log.warning("cannot link to %s: %s", address, cause)


def _proof(role: str, challenge: str, secret: bytes) -> str:
    return hmac.digest(secret, ascii((role, challenge)).encode(), "sha256").hex()
