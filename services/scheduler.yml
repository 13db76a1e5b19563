# Keep both addresses on loopback: nothing else protects Dask here.
services:
  scheduler:
    command: dask scheduler --host 127.0.0.1 --port 8786 --no-dashboard --dashboard-address 127.0.0.1:8787
