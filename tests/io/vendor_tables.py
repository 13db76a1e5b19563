"""Write the same three localizations in each program's layout, units, origin and frame numbers."""

import json

import h5py
import numpy as np
import pandas as pd
import scipy.io

PIXEL_NM = 120
FRAME = np.array([2, 3, 7])
X_NM, Y_NM, Z_NM = np.array([[1250.5, 310.25, 9000], [80.25, 2000, 4100.5], [-120.5, 40, 310]])
PHOTONS, SIGMA_NM, PRECISION_NM = np.array([[900.5, 1500, 420], [130.5, 141, 152], [8.5, 6, 14]])
EXPECTED = {"frame": FRAME, "x_nm": X_NM, "y_nm": Y_NM, "z_nm": Z_NM}
EXPECTED |= {"photons": PHOTONS, "sigma_nm": SIGMA_NM, "precision_nm": PRECISION_NM}
ROI = [40, 10, 100, 50]
MAT_73_HEADER = b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM"


def write_text(path, columns, delimiter=",", title="", footer=b""):
    text = pd.DataFrame(columns).to_csv(sep=delimiter, index=False, lineterminator="\r\n")
    path.write_bytes((title + text).encode() + footer)
    return path


def write_elyra(directory):
    columns = {"Index": [1, 2, 3], "First Frame": FRAME + 1, "Number Frames": [1, 4, 1]}
    columns |= {"Position X [nm]": X_NM, "Position Y [nm]": Y_NM, "Position Z [nm]": Z_NM}
    columns |= {
        "Precision [nm]": PRECISION_NM,
        "Number Photons": PHOTONS,
        "PSF half width [nm]": SIGMA_NM,
        "Channel": 1,
    }
    footer = b"\0\r\r\nVoxelSizeX : 0.12 \xb5m\r\r\nSizeX : 3200\r\r\n\r\nROI List : \r\r\n"
    return write_text(directory / "elyra.txt", columns, "\t", footer=footer)


def write_nstorm(directory, channels=647):
    columns = {"Channel Name": channels, "X": X_NM * 1.01, "Y": Y_NM - 7, "Xc": X_NM + 3, "Yc": Y_NM - 3}
    columns |= {"Width": 2 * SIGMA_NM, "BG": 650.5, "I": 3785.5, "Frame": FRAME + 1, "Length": 1, "Z": 9, "Zc": Z_NM}
    columns |= {"Photons": PHOTONS, "Lateral Localization Accuracy": PRECISION_NM, "Xwc": X_NM, "Ywc": Y_NM}
    return write_text(directory / "nstorm.txt", columns, "\t")


def write_oni(directory):
    columns = {"Channel": [0, 1, 1], "Frame": FRAME, "X (nm)": X_NM, "Y (nm)": Y_NM, "Z (nm)": Z_NM}
    columns |= {"X precision (nm)": PRECISION_NM * 0.2, "Y precision (nm)": PRECISION_NM * 1.4}
    columns |= {"X (pix)": X_NM / PIXEL_NM, "Y (pix)": Y_NM / PIXEL_NM, "Photons": PHOTONS, "Background": 3.5}
    columns |= {"PSF Sigma X (pix)": SIGMA_NM * 2 / PIXEL_NM, "PSF Sigma Y (pix)": SIGMA_NM / 2 / PIXEL_NM}
    return write_text(directory / "oni.csv", columns)


def write_oni_with_indices(directory):
    columns = {"channelIndex": 0, "frameIndex": FRAME, "x (nm)": X_NM, "y (nm)": Y_NM, "z (nm)": Z_NM}
    columns |= {"intensity (photons)": PHOTONS, "sigmaX (nm)": SIGMA_NM, "sigmaY (nm)": SIGMA_NM}
    return write_text(directory / "oni-indices.csv", columns | {"localization precision (nm)": PRECISION_NM})


def write_rapidstorm(directory, has_tracks=False):
    lengths = {"Position-0-0": X_NM - PIXEL_NM / 2, "Position-1-0": Y_NM - PIXEL_NM / 2, "Position-2-0": Z_NM}
    lengths |= {f"Position-{index}-0-uncertainty": PRECISION_NM for index in (0, 1)}
    lengths |= {f"PSFWidth-{index}-0": SIGMA_NM * 2.35482 for index in (0, 1)}
    fields = "".join(f'<field identifier="{name}" unit="nanometer" />' for name in lengths)
    fields += '<field identifier="ImageNumber-0-0" unit="frame" /><field identifier="Amplitude-0-0" unit="A/D count" />'
    rows = [" ".join(map(str, row)) for row in zip(*lengths.values(), FRAME, PHOTONS, strict=True)]
    if has_tracks:
        fields += f"<localizations>{fields}</localizations>"
        rows = [f"{row} {count}" + f" {row}" * count for count, row in enumerate(rows, 1)]
    (path := directory / "rapidstorm.txt").write_text("\n".join([f"# <localizations>{fields}</localizations>", *rows]))
    return path


def write_decode_hdf5(directory, sizes_nm=(130, PIXEL_NM)):
    with h5py.File(path := directory / "decode.h5", "w") as file:
        file.create_group("decode").attrs["version"] = "0.10.0"
        file.create_group("meta").attrs.update({"xy_unit": "px", "px_size": sizes_nm})
        file["data/xyz"] = np.column_stack([Y_NM / sizes_nm[0] - 0.5, X_NM / sizes_nm[1] - 0.5, Z_NM])
        file["data/xyz_sig"] = np.column_stack([PRECISION_NM / sizes_nm[0], PRECISION_NM / sizes_nm[1], [20] * 3])
        file["data"].update({"phot": PHOTONS, "frame_ix": FRAME, "id": [-1] * 3, "xyz_cr": h5py.Empty("f")})
    return path


def write_decode_csv(directory):
    metadata = json.dumps({"xy_unit": "nm", "px_size": [130.0, float(PIXEL_NM)]})
    columns = {"x": Y_NM - 65, "y": X_NM - PIXEL_NM / 2, "z": Z_NM, "phot": PHOTONS, "frame_ix": FRAME, "id": -1}
    columns |= {"x_cr": np.nan, "x_sig": PRECISION_NM, "y_sig": PRECISION_NM}
    return write_text(
        directory / "decode.csv", columns, title=f'# DECODE EmitterSet\n# {{"version": "0"}}\n# {metadata}\n'
    )


def build_saveloc():
    fields = {"xnm": X_NM + (ROI[0] + 0.5) * PIXEL_NM, "ynm": Y_NM + (ROI[1] + 0.5) * PIXEL_NM, "znm": Z_NM}
    fields |= {"frame": FRAME + 1.0, "phot": PHOTONS, "PSFxnm": SIGMA_NM, "locprecnm": PRECISION_NM}
    fields["channel"] = np.array([0, 1, 1], np.uint8)
    return {"loc": fields, "file": {"name": "a", "info": {"roi": ROI, "cam_pixelsize_um": [PIXEL_NM / 1000] * 2}}}


def write_smap_7(directory, is_compressed=True, saveloc=None):
    variables = {"fileformat": {"name": "sml"}, "saveloc": saveloc or build_saveloc()}
    scipy.io.savemat(path := directory / "a_sml.mat", variables, do_compression=is_compressed, oned_as="column")
    return path


def write_smap_73(directory, has_two_movies=False):
    saveloc = build_saveloc()
    with h5py.File(path := directory / "a_sml.mat", "w", userblock_size=512) as file:
        file.create_group("saveloc/loc").update({name: column[None] for name, column in saveloc["loc"].items()})
        file.create_dataset("saveloc/loc/bg", data=np.zeros(2, np.uint64)).attrs["MATLAB_empty"] = 1
        (info := file.create_group("#refs#/a" if has_two_movies else "saveloc/file/info")).update(
            saveloc["file"]["info"]
        )
        if has_two_movies:
            file.create_dataset("saveloc/file/info", data=[[info.ref], [info.ref]], dtype=h5py.ref_dtype)
    with path.open("r+b") as file:
        file.write(MAT_73_HEADER)
    return path


def write_picasso_csv(directory):
    columns = {"id": [0, 1, 2], "frame": FRAME, "x [nm]": X_NM - PIXEL_NM / 2, "y [nm]": Y_NM - PIXEL_NM / 2}
    columns |= {"z [nm]": Z_NM, "sigma1 [nm]": SIGMA_NM, "sigma2 [nm]": SIGMA_NM, "intensity [photon]": PHOTONS}
    return write_text(directory / "picasso.csv", columns | {"bkgstd [photon]": 0, "uncertainty_xy [nm]": PRECISION_NM})


# Name -> the writer, the columns that the format lacks, and the pixel size if the reader needs it.
WRITERS = {
    "elyra": (write_elyra, (), None),
    "nstorm": (write_nstorm, (), None),
    "oni": (write_oni, (), None),
    "oni indices": (write_oni_with_indices, (), None),
    "rapidstorm": (write_rapidstorm, ("photons",), PIXEL_NM),
    "rapidstorm tracks": (lambda directory: write_rapidstorm(directory, True), ("photons",), PIXEL_NM),
    "decode hdf5": (write_decode_hdf5, ("sigma_nm",), None),
    "decode csv": (write_decode_csv, ("sigma_nm",), None),
    "smap 6": (lambda directory: write_smap_7(directory, False), (), None),
    "smap 7": (write_smap_7, (), None),
    "smap 7.3": (write_smap_73, (), None),
    "smap 7.3 two movies": (lambda directory: write_smap_73(directory, True), (), None),
    "picasso csv": (write_picasso_csv, (), PIXEL_NM),
}
