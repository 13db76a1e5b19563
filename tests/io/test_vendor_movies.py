"""The vendors' movie formats: pixels, metadata, the selection of one movie, and inconsistent files."""

import gzip
import sys
from compression import zstd
from functools import partial

import h5py
import numpy as np
import pytest
import tifffile
import vendor_movies as vendors
from astropy.io import fits
from test_movie_formats import assert_movie_equals, assert_rejected
from vendor_movies import FRAMES

from streamloc.cli.flags import CameraFlags
from streamloc.io.movies import IncompleteMovieWarning, MovieChoice, open_movie

pytestmark = pytest.mark.filterwarnings("error")

PLANES = np.random.default_rng(3).integers(1, 60000, (2, 4, 3, 2, 18, 26), dtype=np.uint16)  # position, t, z, channel
ORCA_TAGS = {"Orca-CONVERSION FACTOR COEFF": "0.4800", "Orca-CONVERSION FACTOR OFFSET": "100.0000"}
SOLIS_CARDS = {"OUTPTAMP": "Electron Multiplying", "EMREALGN": True, "GAIN": 300, "HBIN": 2}
NIS_TEXT = "Binning: 2x2\r\nReadout Mode: EM Gain 17MHz at 16-bit\r\nEM Gain Multiplier: 300\r\n"


@pytest.mark.parametrize(
    ("write", "pixel_size_nm"),
    [
        (vendors.write_dcimg, None),
        (partial(vendors.write_dcimg, version=7), None),
        (partial(vendors.write_dcimg, version=0x2000000, footer_bytes=512), None),
        (partial(vendors.write_dcimg, footer_bytes=16, padding=6), None),
        (vendors.write_sif, None),
        (vendors.write_czi, 100),
        (partial(vendors.write_czi, encode=zstd.compress, compression=5), 100),
        (vendors.write_lsm, 100),
        (partial(vendors.write_lsm, compression="lzw"), 100),
        (vendors.write_lif, 100),
        (vendors.write_stk, 100),
        (partial(vendors.write_stk, name="a.TIF", z_step=1), 100),
        (vendors.write_fits, None),
        (partial(vendors.write_fits, frames=FRAMES.astype("f4")), None),
        (partial(vendors.write_hdf5, attributes={"element_size_um": [1, 0.1, 0.1]}), 100),
        (partial(vendors.write_hdf5, chunks=(5, 8, 8), compression="gzip", shuffle=True), None),
        (vendors.write_image_files, 100),
        (partial(vendors.write_image_files, version=1), 100),
        (vendors.write_nd2, 100),
    ],
)
def test_format_gives_frames_and_pixel_size(write, pixel_size_nm, tmp_path):
    assert_movie_equals(path := write(tmp_path), FRAMES, pixel_size_nm)
    assert_rejected(path, "omit --channel", channel=1)
    with open_movie(path) as movie:
        assert movie.read(3, 3).pixels.shape == (0, 18, 26)


@pytest.mark.parametrize(
    ("write", "camera_settings", "placement"),
    [
        (vendors.write_dcimg, {}, ((64, 1020), 1)),
        (vendors.write_sif, {"em_gain": 150}, (None, 2)),
        (partial(vendors.write_sif, amplifier=1), {}, (None, 2)),
        (partial(vendors.write_sif, real_gain=0), {}, (None, 2)),
        (vendors.write_czi, {"em_gain": 200}, (None, 2)),
        (partial(vendors.write_fits, **SOLIS_CARDS), {"em_gain": 300}, (None, 2)),
        (partial(vendors.write_fits, **SOLIS_CARDS | {"OUTPTAMP": "Conventional"}), {}, (None, 2)),
        (partial(vendors.write_nd2, capturing=NIS_TEXT), {"em_gain": 300}, (None, 2)),
        (partial(vendors.write_nd2, capturing=NIS_TEXT + "EM Gain Multiplier: 50"), {}, (None, 2)),
        (partial(vendors.write_nd2, capturing=NIS_TEXT.replace("EM Gain 17", "Normal 1")), {}, (None, 2)),
        (partial(vendors.write_image_files, tags=ORCA_TAGS), {"offset": 100, "electrons_per_adu": 0.48}, ((8, 4), 1)),
    ],
)
def test_camera_settings_are_read_only_where_unambiguous(write, camera_settings, placement, tmp_path):
    with open_movie(write(tmp_path)) as movie:
        assert (movie.camera_settings, movie.placement) == (camera_settings, placement)


def test_flags_override_recorded_camera_settings(tmp_path, capsys):
    flags = {"offset": 100, "electrons_per_adu": 5}
    with open_movie(path := vendors.write_czi(tmp_path)) as movie:
        camera = CameraFlags(flags).resolve_camera(movie, path)
        assert (camera.em_gain, camera.read_noise_e, camera.pixel_size_nm) == (200, 50, 100)
        assert "Using --em-gain 200" in capsys.readouterr().out
        assert CameraFlags(flags | {"em_gain": 190}).resolve_camera(movie, path).em_gain == 190
        with pytest.warns(UserWarning, match="records --em-gain 200: using 1"):
            assert CameraFlags(flags | {"em_gain": 1}).resolve_camera(movie, path).em_gain == 1


def write_labelled_hdf5(directory):
    labels = np.array(["position", "t", "z", "c", "y", "x"], h5py.string_dtype())
    return vendors.write_hdf5(directory, PLANES, {"DIMENSION_LABELS": labels, "element_size_um": [0.1, 0.1]})


@pytest.mark.parametrize(
    ("write", "channel"),
    [
        (partial(vendors.write_czi, frames=PLANES, codes="STZC"), "CF568"),
        (partial(vendors.write_czi, frames=PLANES, codes="MTZC"), 1),
        (partial(vendors.write_lif, frames=PLANES, codes="MTZC"), "green"),
        (partial(vendors.write_lsm, frames=PLANES), 1),
        (partial(vendors.write_lsm, frames=PLANES, compression="lzw"), 1),
        (write_labelled_hdf5, 1),
    ],
)
def test_channels_positions_and_slices_are_never_mixed(write, channel, tmp_path):
    path, choice = write(tmp_path), {"position": 1, "slice": 2, "channel": channel}
    assert_movie_equals(path, PLANES[1, :, 2, 1], 100, **choice)
    for axis in choice:
        assert_rejected(path, f"so pass --{axis}", **choice | {axis: None})


@pytest.mark.parametrize(
    ("write", "axis"),
    [
        (partial(vendors.write_czi, codes="C"), "channel"),
        (partial(vendors.write_czi, codes="Z"), "slice"),
        (partial(vendors.write_lif, codes="W"), "channel"),
        (partial(vendors.write_lif, codes="Z"), "slice"),
        (partial(vendors.write_stk, z_step=2), "slice"),
        (partial(vendors.write_fits, CTYPE3="WAVE"), "channel"),
        (partial(vendors.write_hdf5, attributes={"element_size_um": [0.05, 0.1, 0.1]}), "slice"),
    ],
)
def test_spectrum_or_z_stack_is_time_only_on_request(write, axis, tmp_path):
    assert_rejected(path := write(tmp_path), f"holds 12 {axis}s")
    with open_movie(path, MovieChoice(**{axis: "all"})) as movie:
        np.testing.assert_array_equal(movie.read(0, 12).pixels, FRAMES)


def test_stk_wavelengths_are_channels(tmp_path):
    assert_rejected(path := vendors.write_stk(tmp_path, wavelengths=(647, 561)), "--channel 647 or 561")
    assert_movie_equals(path, FRAMES[1::2], 100, channel=561)
    assert_rejected(vendors.write_stk(tmp_path, wavelengths=(647, 647, 561)), "irregular order", channel=647)


def test_several_images_in_one_file_are_positions(tmp_path):
    assert_rejected(path := vendors.write_lif(tmp_path, names=("cell", "beads")), "--position cell or beads")
    assert_movie_equals(path, FRAMES + 1, 100, position="beads")
    fits.append(path := vendors.write_fits(tmp_path), FRAMES[:5].copy(), fits.Header({"EXTNAME": "DARK"}))
    assert_rejected(path, "2 positions")
    assert_movie_equals(path, FRAMES[:5], position="dark")
    with h5py.File(path := vendors.write_hdf5(tmp_path), "a") as file:
        file["dark"] = FRAMES[:5]
    assert_rejected(path, "--position dark or camera/frames")
    assert_movie_equals(path, FRAMES, position="camera/frames")


@pytest.mark.parametrize("version", [1, 2])
def test_image_files_open_from_acquisition_position_or_file(version, tmp_path):
    frames = PLANES[:, :, 0].swapaxes(1, 2)
    vendors.write_image_files(tmp_path, frames, version)
    assert_rejected(tmp_path, "--position Pos0 or Pos1", channel="GFP")
    assert_movie_equals(tmp_path, frames[1, 1], 100, position="Pos1", channel="GFP")
    assert_rejected(tmp_path / "Pos1", "--channel Cy5 or GFP")
    assert_movie_equals(tmp_path / "Pos1", frames[1, 0], 100, channel="Cy5")
    assert_movie_equals(last := max((tmp_path / "Pos1").glob("*.tif")), frames[1, 1], 100)
    assert_movie_equals(last, frames[1, 0], 100, channel="Cy5")
    for file in (tmp_path / "Pos1").glob("*000000002*"):
        file.unlink()
    assert_rejected(last, "a file is missing between")


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}])
def test_imagej_signed_stack_has_its_original_values(options, tmp_path):
    assert_movie_equals(vendors.write_imagej_signed(tmp_path, **options), FRAMES.astype(int) - 32768)


def test_imagej_density_calibration_is_not_applied(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", FRAMES, imagej=True, metadata={"axes": "TYX", "cf": 0, "c0": -5.0, "c1": 2.0})
    assert_movie_equals(tmp_path / "a.tif", FRAMES)


def test_fits_scaling_is_applied(tmp_path):
    path = vendors.write_fits(tmp_path, (stored := FRAMES.astype("i2")), SCALE=0.5, ZERO=10)
    path.write_bytes(path.read_bytes().replace(b"SCALE ", b"BSCALE").replace(b"ZERO ", b"BZERO"))
    assert_movie_equals(path, stored * 0.5 + 10)


def test_nd2_frames_are_counted_from_its_index(tmp_path):
    for loop_count in (1, 5):
        assert_movie_equals(vendors.write_nd2(tmp_path, loop_count=loop_count), FRAMES, 100)
    assert_rejected(vendors.write_nd2(tmp_path, loop_count=5, loop_type=4), "12 planes, but its loops declare 5")
    assert_rejected(vendors.write_nd2(tmp_path, skipped=[4]), "plane 4 is missing")
    with pytest.warns(IncompleteMovieWarning, match="10 complete frames of 12"):
        assert_movie_equals(vendors.write_nd2(tmp_path, skipped=[10, 11]), FRAMES[:10], 100)


@pytest.mark.parametrize("name", ["dcimg", "sif", "czi", "lif", "fits"])
def test_truncated_file_gives_its_complete_frames(name, tmp_path):
    path = getattr(vendors, f"write_{name}")(tmp_path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.warns(IncompleteMovieWarning), open_movie(path) as movie:
        assert 5 <= len(movie) <= 8
        np.testing.assert_array_equal(movie.read(0, 12).pixels, FRAMES[: len(movie)])


def test_czi_directory_with_absurd_dimension_count_is_rebuilt(tmp_path):
    content = bytearray((path := vendors.write_czi(tmp_path)).read_bytes())
    offset = content.index(b"ZISRAWDIRECTORY") + 32 + 128 + 28
    content[offset : offset + 4] = (2**31 - 1).to_bytes(4, "little")
    path.write_bytes(content)
    with pytest.warns(IncompleteMovieWarning):
        assert_movie_equals(path, FRAMES, 100)


def test_pyme_file_gives_its_coordinates_and_camera(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["ImageData"] = FRAMES.swapaxes(1, 2)
        file.create_group("MetaData/voxelsize").attrs.update(x=0.1, y=0.1)
        file.create_group("MetaData/Camera").attrs.update(ADOffset=99.0, ElectronsPerCount=4.5, TrueEMGain=30.0)
    assert_movie_equals(tmp_path / "a.h5", FRAMES, 100)
    with open_movie(tmp_path / "a.h5") as movie:
        assert movie.camera_settings == {"offset": 99, "electrons_per_adu": 4.5, "em_gain": 30}


@pytest.mark.parametrize("kind", ["link", "soft link", "virtual", "external"])
def test_hdf5_movie_never_reads_another_file(kind, tmp_path):
    other = str(vendors.write_hdf5(tmp_path))
    FRAMES.tofile(tmp_path / "pixels")
    with h5py.File(tmp_path / "b.h5", "w") as file:
        if kind == "virtual":
            layout = h5py.VirtualLayout(FRAMES.shape, FRAMES.dtype)
            layout[:] = h5py.VirtualSource(other, "camera/frames", FRAMES.shape)
            file.create_virtual_dataset("frames", layout)
        elif kind == "external":
            file.create_dataset("frames", FRAMES.shape, FRAMES.dtype, external=tmp_path / "pixels")
        else:
            file["other"] = h5py.ExternalLink(other, "camera/frames" if kind == "link" else "camera")
            file["frames"] = h5py.SoftLink("/other/frames")
    assert_rejected(tmp_path / "b.h5", "other files")


@pytest.mark.parametrize(
    ("shape", "written", "message"),
    [
        ((10**12, 18, 26), [], "before its first complete frame"),
        ((10**12, 18, 26), [0, -1], "never written"),
        ((12, 18, 26), [0, 1, 3, -1], "never written"),
        ((2, 16000, 16000), [], "declares 512,000,000 bytes"),
        ((2, 10**9, 10**9), [], "outside the limit"),
    ],
)
def test_hdf5_movie_with_unwritten_pixels_is_rejected(shape, written, message, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("frames", shape, "u2", chunks=(1, 18, 26))
        for index in written:
            dataset[index] = FRAMES[0]
    assert_rejected(tmp_path / "a.h5", message)


def test_preallocated_hdf5_movie_ends_at_its_last_written_frame(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("frames", (1000, 18, 26), "u2", chunks=(5, 18, 26))[:12] = FRAMES
    with pytest.warns(IncompleteMovieWarning, match="12 complete frames of 1,000"):
        assert_movie_equals(tmp_path / "a.h5", FRAMES)


def test_unreadable_variant_is_rejected_with_advice(tmp_path):
    assert_rejected(vendors.write_dcimg(tmp_path, version=0x3000000), "version 0x3000000.*OME-TIFF")
    assert_rejected(vendors.write_sif(tmp_path, region_count=2), "several sensor regions")
    assert_rejected(vendors.write_czi(tmp_path, codes="H"), r"dimension H\): export")
    assert_rejected(vendors.write_lif(tmp_path, codes="A"), "OME-TIFF")
    assert_rejected(vendors.write_hdf5(tmp_path, np.ones((2, 18, 26, 3))), "RGB")
    fits.CompImageHDU(FRAMES.copy()).writeto(tmp_path / "tiled.fits")
    (tmp_path / "zipped.fits").write_bytes(gzip.compress(vendors.write_fits(tmp_path).read_bytes()))
    for name in ("tiled.fits", "zipped.fits"):
        assert_rejected(tmp_path / name, "decompress it")
    (tmp_path / "a.cxd").touch()
    assert_rejected(tmp_path / "a.cxd", "unsupported.*OME-TIFF")


@pytest.mark.parametrize(
    ("extra", "package", "module"),
    [("czi", "czifile", "zeiss_czi"), ("sif", "sif_parser._sif_open", "andor"), ("fits", "astropy.io", "fits")],
)
def test_missing_extra_gives_install_command(extra, package, module, tmp_path, monkeypatch):
    path = getattr(vendors, f"write_{extra}")(tmp_path)
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"streamloc.io.movies.{module}", raising=False)
    assert_rejected(path, rf'pip install "streamloc\[{extra}\]"')
