"""The dashboard's web server: HTTP API, websocket and access control."""
