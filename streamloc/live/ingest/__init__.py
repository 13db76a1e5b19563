"""Receive frames from senders: the socket, authentication, sessions and buffers."""
