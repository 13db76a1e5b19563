from typing import get_args

import pytest

from streamloc import Settings
from streamloc.core.errors import InputError
from streamloc.estimators import METHODS
from streamloc.localization.settings import Shape
from streamloc.psf.shapes import SHAPES


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"method": "gauss"}, "not one of mle, "),
        ({"method": ["mle"]}, "method: "),
        ({"method": "centroid", "overlaps": "fit"}, "one spot at a time"),
        ({"method": "separable-mle", "overlaps": "fit"}, "one spot at a time"),
        ({"method": "radial", "psf_shape": "free-width"}, "fits no PSF"),
        ({"method": "separable-mle", "psf_shape": "airy"}, "works only with"),
        ({"method": "gaussian-mask", "psf_shape": "free-width"}, "works only with"),
        ({"min_photons": 500, "max_photons": 400}, "no spot is accepted"),
        ({"psf": "beads.psf", "method": "radial"}, "cannot fit a 3D calibration"),
        ({"psf": "beads.psf", "psf_shape": "airy"}, "gives the PSF's shape"),
        ({"psf": "beads.psf", "psf_sigma_nm": 140}, "gives the PSF's width"),
        ({"psf": "beads.psf", "min_p_value": 0.01}, "for 2D only"),
    ],
)
def test_invalid_settings_are_rejected_with_a_reason(settings, reason):
    with pytest.raises(InputError, match=reason):
        Settings(**settings)


def test_overlaps_defaults_by_method_unless_set_explicitly():
    centroid = Settings().replace_fields({"method": "centroid"})
    assert (centroid.overlaps, centroid.replace_fields({"method": "least-squares"}).overlaps) == ("reject", "fit")
    assert Settings(overlaps="keep").replace_fields({"method": "centroid"}).overlaps == "keep"
    assert Settings(overlaps="reject").replace_fields({"threshold": 6}).overlaps == "reject"


def test_settings_list_every_method_and_shape():
    assert get_args(Shape) == tuple(SHAPES)
    assert all(name in Settings.model_fields["method"].description for name in METHODS)
