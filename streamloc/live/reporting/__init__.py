"""The report of a run, for the dashboard and for `streamloc analyze`."""
