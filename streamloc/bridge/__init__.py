"""Micro-Manager integration: sends its frames to the analyzer and applies laser levels, in the acquisition program."""
