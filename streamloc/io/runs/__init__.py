"""The run store: one directory per run, appended to during acquisition. docs/runs.md describes the format."""
