import json

import numpy as np
import pytest
import tifffile

from streamloc import InputError
from streamloc.io.images import write_tiff


@pytest.mark.parametrize("shape", [(5, 7), (3, 5, 7), (2, 5, 3)])
def test_tiff_round_trips_pixels_scale_and_description(shape, tmp_path):
    image = np.random.default_rng(0).random(shape)
    write_tiff(path := tmp_path / "µ.tif", image, 12.5, overwrite=False, description={"name": "Zelle ü\n"})
    with tifffile.TiffFile(path) as tiff:
        np.testing.assert_array_equal(tiff.asarray(), image.astype(np.float32))
        assert (tiff.pages.first.resolution, tiff.imagej_metadata["unit"]) == ((80, 80), "um")
        assert json.loads(tiff.imagej_metadata["Info"])["name"] == "Zelle ü\n"
    with pytest.raises(InputError, match="--overwrite"):
        write_tiff(path, image, 12.5, overwrite=False)
    assert list(tmp_path.iterdir()) == [path]
