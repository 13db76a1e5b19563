import numpy as np
import pytest

from streamloc import Camera, InputError, Localizations, Settings
from streamloc.core.frames import as_pixels


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pixel_size_nm": 0}, "pixel_size_nm"),
        ({"pixel_size_nm": 0.1}, "pixel_size_nm"),  # micrometres
        ({"offset": float("nan")}, "offset"),
        ({"em_gain": 0}, "em_gain"),
        ({"gain": 2}, "'gain' is not one of pixel_size_nm, .*em_gain"),
        ({"self": 2}, "'self' is not one of"),
    ],
)
def test_invalid_camera_error_names_the_field(change, message):
    with pytest.raises(InputError, match=message):
        Camera(**{"pixel_size_nm": 100, "offset": 100, "electrons_per_adu": 1} | change)


def test_unknown_method_error_lists_valid_methods():
    with pytest.raises(InputError, match=r"mle.*separable-mle.*radial"):
        Settings(method="gauss")


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (np.zeros((2, 8, 8, 3), np.uint8), "RGB"),
        (np.zeros((2, 0, 8)), "limit"),
        (np.zeros((2, 8, 8), complex), "integers or floats"),
        (np.where(np.arange(128).reshape(2, 8, 8) == 75, np.nan, 1), "frame 11 has a NaN .* row 1, column 3"),
    ],
)
def test_as_pixels_rejects_invalid_frames(frames, message):
    with pytest.raises(InputError, match=message):
        as_pixels(frames, first_frame=10)


def test_table_indexing_concatenation_and_conversion():
    table = Localizations({"frame": [0, 0, 1], "x_nm": [1, 2, 3]})
    assert Localizations.concatenate([table[:2], table[table["frame"] == 1]]) == table
    assert table.to_pandas()["x_nm"].tolist() == table.to_arrow()["x_nm"].to_pylist() == [1, 2, 3]
    with pytest.raises(KeyError, match="frame, x_nm"):
        table["x"]
