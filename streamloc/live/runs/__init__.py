"""The server's runs, live and archived, and their displays."""
