"""Derive a `Camera`'s fields from the measured statistics and the gains that the user states."""

import math
import warnings
from dataclasses import dataclass

from streamloc.calibration.camera.photon_transfer import PhotonTransfer
from streamloc.calibration.camera.pixel_statistics import ChipCalibration
from streamloc.calibration.camera.profile import CameraFields
from streamloc.core.camera import Camera, get_default_read_noise
from streamloc.core.errors import InputError
from streamloc.core.maps import PixelMaps
from streamloc.core.placement import Placement

QUANTIZATION_VARIANCE_ADU2 = 1 / 12
MIN_ELECTRONS_PER_ADU_WITHOUT_EM = 0.07  # photon-counting CMOS chips have 0.1


@dataclass(frozen=True)
class GainOptions:
    """The gains that the user states. Noise determines only their ratio, so an EMCCD needs one of the two."""

    electrons_per_adu: float | None = None
    em_gain: float | None = None
    emccd: bool = False

    def __post_init__(self) -> None:
        Camera(pixel_size_nm=100, offset=0, electrons_per_adu=self.electrons_per_adu or 1, em_gain=self.em_gain or 1)
        if self.emccd and not (self.electrons_per_adu or self.em_gain):
            raise InputError(
                "an EMCCD needs --electrons-per-adu, from its data sheet or from a calibration with the EM gain off; "
                "or else its nominal --em-gain"
            )

    def resolve_gains(self, transfer: PhotonTransfer | None) -> tuple[float, float]:
        """Return (electrons per ADU, EM gain), with the unknown one computed from `transfer`."""
        if transfer is None:
            if not self.electrons_per_adu or (self.emccd and not self.em_gain):
                raise InputError(
                    "the gain cannot be measured from a dark movie: add --lit or --blinking, or state the camera's "
                    "gains with --electrons-per-adu and, for an EMCCD, --em-gain"
                )
            return self.electrons_per_adu, self.em_gain or 1
        if self.electrons_per_adu and (self.emccd or (self.em_gain or 1) > 1):
            return self.electrons_per_adu, max(transfer.compute_em_gain(self.electrons_per_adu), 1)
        measured = transfer.compute_electrons_per_adu(self.em_gain or 1)
        if self.electrons_per_adu:
            warnings.warn(
                f"using the measured {measured:.3g} electrons per ADU; for an EMCCD, add --emccd", stacklevel=2
            )
        elif measured < MIN_ELECTRONS_PER_ADU_WITHOUT_EM:
            raise InputError(
                f"{measured:.2g} electrons per ADU indicates an EM gain: add --emccd and --electrons-per-adu"
            )
        return measured, self.em_gain or 1


def build_camera_fields(
    chip: ChipCalibration | None,
    transfer: PhotonTransfer | None,
    gain_options: GainOptions,
    name: str,
    placement: Placement,
) -> CameraFields:
    """Return the fields of a profile. An EMCCD gets no maps, because one amplifier reads all its pixels."""
    electrons_per_adu, em_gain = gain_options.resolve_gains(transfer)
    fields: CameraFields = {"electrons_per_adu": electrons_per_adu, "em_gain": em_gain}
    if chip is None:
        assert transfer
        read_noise = get_default_read_noise(em_gain)
        offset = (
            (read_noise / electrons_per_adu) ** 2 + QUANTIZATION_VARIANCE_ADU2 - transfer.intercept
        ) / transfer.slope
        return fields | {"offset": offset, "read_noise_e": read_noise}
    read_noise = math.sqrt(max(chip.dark_variance - QUANTIZATION_VARIANCE_ADU2, 0)) * electrons_per_adu
    fields |= {"offset": chip.offset, "read_noise_e": read_noise}
    if em_gain == 1:
        fields["maps"] = PixelMaps.from_planes(
            chip.build_map_planes(), name=name, corner=placement.corner, binning=placement.binning or 1
        )
    return fields
