"""The web server's listening socket and thread."""

import errno
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import uvicorn
from pydantic import Field, model_validator

from streamloc.core.errors import StreamlocError
from streamloc.core.model import Model
from streamloc.live.analyzer import Analyzer
from streamloc.live.ingest.keyring import Keyring
from streamloc.server.access import LOOPBACK, AccessPolicy, Grant
from streamloc.server.app import create_app
from streamloc.wire.address import is_loopback

MAX_WEBSOCKET_MESSAGE_BYTES = 4096


class TlsOptions(Model):
    """TLS options, passed to uvicorn under the same names."""

    ssl_certfile: Path | None = Field(default=None, description="Serve HTTPS with this PEM file, not a self-signed one")
    ssl_keyfile: Path | None = Field(default=None, description="Its private key, if that is in a file of its own")

    @model_validator(mode="after")
    def _validate_certificate(self) -> Self:
        """Load the certificate early: uvicorn would only fail on its own thread, after the analyzer's slow start."""
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("--ssl-keyfile needs --ssl-certfile")
        if self.ssl_certfile:
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.ssl_certfile, self.ssl_keyfile, "")
            except OSError as error:
                raise ValueError(
                    f"cannot use the certificate {self.ssl_certfile} ({error.strerror}): "
                    "--ssl-certfile and --ssl-keyfile must be matching PEM files, with no password"
                ) from None
        return self


def bind_listener(port: int, host: str = LOOPBACK) -> socket.socket:
    """Return a socket that listens on `host` and `port`, or raise `StreamlocError`.

    Call this before the analyzer's slow start, so that a port conflict is reported at once. Connections queue until
    `serve_dashboard` runs.
    """
    try:
        listener = socket.create_server((host, port))
    except (OSError, TypeError) as error:  # TypeError: `host` cannot be encoded
        cause = "it is in use" if getattr(error, "errno", None) == errno.EADDRINUSE else error
        raise StreamlocError(
            f"cannot serve the dashboard on port {port} of {host}: {cause}. "
            "Pass another --host or --port, or --port 0 for any free one"
        ) from None
    # asyncio sets TCP_NODELAY only on sockets that it created. Without it, a small body follows its header 40 ms late.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def serve_dashboard(
    analyzer: Analyzer, listener: socket.socket, tls: TlsOptions | None = None, keyring: Keyring | None = None
) -> Iterator[str]:
    """Serve on `listener` from a background thread, and yield the dashboard's URL with the token in its fragment.

    Tokens derive from `keyring`: by default the analyzer's, or else the user's. Unless `listener` is on loopback it
    always serves HTTPS, with a self-signed certificate if `tls` has none.
    """
    (host, port), tls = listener.getsockname(), tls or TlsOptions()
    hostname = socket.gethostname() if host == "0.0.0.0" else host
    keyring = keyring or analyzer.keyring or Keyring()
    access = AccessPolicy(keyring, is_local=is_loopback(host) and not analyzer.keyring)
    token = access.create_token(Grant(can_write=True))
    if not (is_loopback(host) or tls.ssl_certfile):
        from streamloc.server.certificate import ensure_certificate  # imported lazily, since loopback does not need it

        certificate_path, key_path = ensure_certificate(keyring.directory, hostname)
        tls = TlsOptions(ssl_certfile=certificate_path, ssl_keyfile=key_path)
    config = uvicorn.Config(
        create_app(analyzer, access),
        # Windows' default event loop closes the listening socket if a peer disconnects during accept.
        loop="asyncio:SelectorEventLoop",
        lifespan="off",
        log_config=None,
        log_level="warning",
        proxy_headers=False,
        server_header=False,
        ws_max_size=MAX_WEBSOCKET_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        timeout_graceful_shutdown=2,
        **tls.model_dump(),
    )
    link = f"{'https' if config.is_ssl else 'http'}://{hostname}:{port}/#token={token}"
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="streamloc-http", daemon=True)
    thread.start()
    try:
        yield link
    finally:
        server.should_exit = True
        thread.join()
