# Any option of `streamloc serve` goes here. While no scheduler runs, all fits are done in this container.
services:
  analyzer:
    command: >-
      streamloc serve --listen tcp://0.0.0.0:5555 --host 0.0.0.0 --runs runs --keys keys
      --scheduler tcp://127.0.0.1:8786
