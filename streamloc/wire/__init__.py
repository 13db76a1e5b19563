"""The streaming protocol and its client. It runs in the acquisition program, so it avoids slow imports like numba."""
