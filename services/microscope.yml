# It images three cells in closed loop, and then stops, so that it does not fill the volume of runs.
services:
  microscope:
    command: streamloc demo --to tcp://analyzer:5555 --key microscope/simulated.key --cells 3 --fps 100
