"""The headings of ThunderSTORM's and SMAP's tables, and the syntax of a heading with a unit."""

import re

# A copy of `precision_nm`. ThunderSTORM 1.3 finds only this heading; later versions and Picasso find only the other.
LEGACY_PRECISION = "uncertainty [nm]"
# Column name -> heading, in output order. A table may lack some. The dipole and fiducial headings are streamloc's.
THUNDERSTORM_HEADINGS = {
    "id": "id",
    "frame": "frame",
    "x_nm": "x [nm]",
    "y_nm": "y [nm]",
    "z_nm": "z [nm]",
    "sigma_nm": "sigma [nm]",
    "sigma1_nm": "sigma1 [nm]",
    "sigma2_nm": "sigma2 [nm]",
    "angle_deg": "angle [deg]",
    "photons": "intensity [photon]",
    "background": "offset [photon]",
    "background_noise": "bkgstd [photon]",
    "precision_nm": "uncertainty_xy [nm]",
    "z_precision_nm": "uncertainty_z [nm]",
    "detections": "detections",
    "polar_deg": "polar [deg]",
    "azimuth_deg": "azimuth [deg]",
    "angle_precision_deg": "uncertainty_angle [deg]",
    "fiducial": "fiducial",
    "molecule": "true_molecule",  # this and the drift columns occur only in simulated ground truth
    **{f"drift_{axis}_nm": f"drift_{axis} [nm]" for axis in "xyz"},
    LEGACY_PRECISION: "uncertainty [nm]",
}
SMAP_HEADINGS = {
    "frame": "frame",
    "x_nm": "xnm",
    "y_nm": "ynm",
    "z_nm": "znm",
    "photons": "phot",
    "background": "bg",
    "precision_nm": "locprecnm",
    "z_precision_nm": "locprecznm",
    "sigma_nm": "PSFxnm",
    "sigma2_nm": "PSFynm",
    "angle_deg": "angledeg",
    "polar_deg": "polardeg",
    "azimuth_deg": "azimuthdeg",
    "angle_precision_deg": "angleprecdeg",
    "fiducial": "fiducial",
}
# ThunderSTORM has the same origin as streamloc. SMAP indexes pixels as MATLAB does: the first one's centre is at 1.
SMAP_FIRST_CENTRE_PX = 1.0

_HEADING_PATTERN = re.compile(r"([^\[(]*+).(.*)[\])]", re.DOTALL)  # a name and a unit; it matches in linear time
_COLUMN_BY_NAME = {
    heading.split(" [")[0].lower(): column_name
    for names in (THUNDERSTORM_HEADINGS, SMAP_HEADINGS)
    for column_name, heading in names.items()
}
# Headings of older ThunderSTORM versions.
_COLUMN_BY_NAME |= {"uncertainty": "precision_nm", "i": "photons", "background": "background"}
# Headings of the SMLM challenge, and streamloc's own.
_COLUMN_BY_NAME |= {f"{axis}{suffix}": f"{axis}_nm" for axis in "xyz" for suffix in ("nano", "_nm")}
_COLUMN_BY_NAME |= {"photons": "photons"}


def parse_heading(heading: str) -> tuple[str, str]:
    """Return the name and the unit in `heading`, in lower case. The unit is empty if there is none."""
    match = _HEADING_PATTERN.fullmatch(heading := heading.strip().lower())
    name, unit = match.groups() if match else (heading, "")
    return "_".join(name.split()), unit.strip()


def identify_column(heading: str) -> str | None:
    """Return streamloc's column for a heading of ThunderSTORM or SMAP, whatever its unit, or None."""
    return _COLUMN_BY_NAME.get(parse_heading(heading)[0])
