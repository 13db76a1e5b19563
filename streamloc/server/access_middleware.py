"""Middleware that applies `AccessPolicy` and the request limits before routing, so that no route is unprotected."""

import re
from collections import Counter
from urllib.parse import parse_qsl, urlencode

from fastapi import HTTPException, status
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from streamloc.live.analyzer import Analyzer
from streamloc.server.access import AccessPolicy, Grant
from streamloc.server.api import RUN_NOT_FOUND_MESSAGE

READ_METHODS = ("GET", "HEAD")  # includes the websocket handshake, so the websocket must never change state
# The health check and the page's static files, which contain no run data.
PUBLIC_PATH_PATTERN = re.compile(r"/(healthz|index\.html|icon\.svg|(js|css|vendor)/[\w.-]+)?")
UPLOAD_PATHS = ("/api/tables", "/api/psfs")  # exempt from MAX_BODY_BYTES: their routes set their own limits
MAX_BODY_BYTES = 64 << 10
# Counted separately for each microscope's tokens and for the server-wide tokens.
MAX_CONCURRENT_READERS = {"websocket": 32, "http": 128}
TOKEN_REQUIRED_MESSAGE = (
    "this needs the token: open the link that streamloc printed. "
    "A program sends the end of that link as 'Authorization: Bearer TOKEN', or in a GET as '?token=TOKEN'"
)
REFUSAL_REASON_BY_STATUS = {403: "forbidden", 404: "forbidden", 413: "too-large", 503: "too-many-viewers"}
RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # otherwise a browser could mix the modules of two versions after an upgrade
}


class AccessMiddleware:
    def __init__(self, app: ASGIApp, access: AccessPolicy, analyzer: Analyzer) -> None:
        self._app, self._access, self._analyzer = app, access, analyzer
        self._reader_counts: Counter[tuple[str | None, str]] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in RESPONSE_HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        async def receive_until_revoked() -> Message:
            message = await receive()
            if message["type"] == "websocket.receive" and self._access.resolve_grant(token) is None:
                await WebSocketClose(status.WS_1008_POLICY_VIOLATION, "the token is revoked")(scope, receive, send)
                return {"type": "websocket.disconnect", "code": status.WS_1008_POLICY_VIOLATION}
            return message

        is_read = scope.get("method", "GET") in READ_METHODS
        query_token = _pop_query_token(scope) if is_read else ""
        token = Headers(scope=scope).get("authorization", "").removeprefix("Bearer ") or query_token
        try:
            grant = scope["grant"] = self._authorize_request(scope, token, is_read)
        except HTTPException as error:
            peer = (scope.get("client") or ["?"])[0]
            log_message = f"refused a request from {peer}: {error.detail}"
            self._analyzer.registry.refusals.record(REFUSAL_REASON_BY_STATUS[error.status_code], log_message)
            response = JSONResponse({"detail": error.detail}, error.status_code)
            return await (response if scope["type"] == "http" else WebSocketClose())(scope, receive, send_with_headers)
        reader_key, is_counted = (grant.microscope if grant else None, scope["type"]), is_read and grant is not None
        self._reader_counts[reader_key] += is_counted
        try:
            await self._app(scope, receive_until_revoked, send_with_headers)
        finally:
            self._reader_counts[reader_key] -= is_counted

    def _authorize_request(self, scope: Scope, token: str, is_read: bool) -> Grant | None:
        """Return the request's grant, or None for a public path. Raise `HTTPException` to refuse the request."""
        headers, path = Headers(scope=scope), scope["path"]
        if origin_error := self._access.find_origin_error(scope["scheme"], headers):
            raise HTTPException(403, origin_error)
        if is_read and PUBLIC_PATH_PATTERN.fullmatch(path):
            return None
        if (grant := self._access.resolve_grant(token)) is None:
            raise HTTPException(403, TOKEN_REQUIRED_MESSAGE)
        if not (is_read or grant.can_write):
            is_view_only = token == self._access.create_token(grant)
            raise HTTPException(403, "this link is only for viewing" if is_view_only else TOKEN_REQUIRED_MESSAGE)
        if grant.microscope and path.startswith("/api/runs/"):
            if path.split("/")[3] not in self._analyzer.registry.get_visible_runs(grant.microscope):
                raise HTTPException(404, RUN_NOT_FOUND_MESSAGE)
        elif grant.microscope and not path.startswith("/api/"):
            raise HTTPException(403, "this path needs the server-wide token, not the token of one microscope")
        if is_read:  # writes are exempt from the concurrency limit, since one may be turning a laser off
            if self._reader_counts[grant.microscope, scope["type"]] >= (limit := MAX_CONCURRENT_READERS[scope["type"]]):
                raise HTTPException(503, f"the limit of {limit} concurrent viewers or requests is reached: retry later")
        elif path not in UPLOAD_PATHS and (
            "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_BODY_BYTES
        ):
            raise HTTPException(413, f"the request body needs a Content-Length of at most {MAX_BODY_BYTES:,} bytes")
        return grant


def _pop_query_token(scope: Scope) -> str:
    """Remove the `token` parameter from the query string in `scope` and return its value, or "" if it is absent.

    Browsers cannot set headers on a websocket or a download link, so those pass the view-only token in the query.
    """
    query: str = scope["query_string"].decode("latin-1")
    fields = parse_qsl(query, keep_blank_values=True)
    scope["query_string"] = urlencode([field for field in fields if field[0] != "token"]).encode()
    return dict(fields).get("token", "")
