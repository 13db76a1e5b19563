# Raise --nworkers to the cores that the analyzer leaves free.
services:
  workers:
    command: >-
      dask worker tcp://127.0.0.1:8786 --nworkers 2 --nthreads 1
      --host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:8790
