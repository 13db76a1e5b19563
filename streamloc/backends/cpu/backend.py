"""The `Backend` that runs on the calling thread."""

from streamloc.backends.cpu.joint_fit import fit_jointly
from streamloc.backends.cpu.measure import measure
from streamloc.backends.cpu.peak_scan import find_peaks


class CpuBackend:
    find_peaks = staticmethod(find_peaks)
    measure = staticmethod(measure)
    fit_jointly = staticmethod(fit_jointly)
