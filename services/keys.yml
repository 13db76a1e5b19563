# Runs once at each start, and keeps a key that it has made before.
services:
  keys:
    command: streamloc keys simulated --keys keys --output microscope/simulated.key
