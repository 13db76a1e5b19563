"""Writers of the vendors' movie formats, with the structures that the acquisition programs write."""

import json
import struct
from itertools import product

import h5py
import numpy as np
import tifffile
from astropy.io import fits

FRAMES = np.random.default_rng(2).integers(1, 60000, (12, 18, 26), dtype=np.uint16)


def write_dcimg(directory, frames=FRAMES, version=0x1000000, footer_bytes=32, padding=0, top=1020):
    """With a footer of 32 bytes, or in version 7, a stamp replaces the first 4 pixels of one row."""
    count, height, width = frames.shape
    row_bytes, path = 2 * (width + padding), directory / "a.dcimg"
    header = bytearray(112 + 752)
    struct.pack_into("<8sI20x3I", header, 0, b"DCIMG", version, 1, count, 112)
    if version == 7:
        footer_bytes, stamp_row = 0, 5
        fields = count, 2, width, row_bytes, height, row_bytes * height, 752, 752 + count * row_bytes * height
        struct.pack_into("<2I4x4I8xIQ", header, 112 + 32, *fields)
    else:
        stamp_row = None if footer_bytes < 32 else 0 if version == 0x2000000 else 1023 - top
        fields = count, 2, width, height, row_bytes, row_bytes * height, 752, footer_bytes
        struct.pack_into("<2I4x4I8xQ20xI", header, 112 + 60, *fields)
        struct.pack_into("<4H", header, 112 + 712, 64, width, top, height)
    with path.open("wb") as file:
        file.write(header)
        for number, frame in enumerate(frames):
            stored, originals = np.pad(frame, ((0, 0), (0, padding))), b""
            if stamp_row is not None:
                stored[stamp_row, :4], originals = (0, 65535, 0, 65535), frame[stamp_row, :4].tobytes()
            footer = (struct.pack("<3I", number, 0, 0) + originals).ljust(footer_bytes, b"\0")
            file.write(stored.tobytes() + footer[:footer_bytes])
        if version == 7:
            file.write(struct.pack("<8xQ24xI116x", 160, 272 + 20 * count))
            file.write(struct.pack("<88xQ4xIQ", 272 + 12 * count, stamp_row * row_bytes, 8))
            file.write(bytes(12 * count) + frames[:, stamp_row, :4].tobytes())  # after the numbers and times
    return path


def write_sif(directory, frames=FRAMES, amplifier=0, real_gain=1, region_count=1):
    count, height, width = frames.shape
    lines = [
        "Andor Technology Multi-Channel File\n65538 1",
        "65567 0 0 1 1600000000 -70 \0 \0 \0 \3 \6 0 0.02 0.021 0.021 1 \0 0.021 1e-07 0 1 150 0 0 0 0 0 \4 \0 1 0 4"
        + " 0" * 9
        + f" 3.3e-06 {amplifier} 2 1234 0 1 -70 1 0 {real_gain} 0 0 -1",
        "DU897_BV \n 512 512 5\na.sif \n65538 4\ntext\n65538 \1 \2 \3 \0 0 0",
        *["0 0"] * 10,
        "65539 0 0 0 0 0 0 0 0 0",
        *["0 0"] * 7,
        "65540 \1 \0 \1 \0 \1 \0",
        *["0 1 0 0"] * 3,
        "422\n16\n16\n1\n12\nPixel number6\nCounts12",
        f"Pixel number65541 1 512 512 1 {count} {region_count} {frames.size} {height * width}",
        *[f"65538 1 {2 * height} {2 * width} 1 2 2 0"] * region_count,
        *[f"{21000 * number:10}" for number in range(count)],
        "0\n",
    ]
    with (directory / "a.sif").open("wb") as file:
        file.write("\n".join(lines).encode())
        file.writelines(frame.astype("<f4").tobytes() for frame in frames)
        file.write(b"0\n0\n0\n0\n")
    return directory / "a.sif"


def write_czi(directory, frames=FRAMES, codes="T", encode=None, compression=0):
    """`codes` names the axes of `frames` before y and x."""

    def write_segment(name, body):
        offset = file.tell()
        file.write(struct.pack("<16sqq", name, len(body), len(body)) + body)
        return offset

    def write_header(directory_offset):
        file.seek(0)
        write_segment(b"ZISRAWFILE", struct.pack("<i44xiqq", 1, 0, directory_offset, 544).ljust(512, b"\0"))

    scaling = "".join(f'<Distance Id="{axis}"><Value>1E-07</Value></Distance>' for axis in "XYZ")
    channels = "".join(
        f'<Channel Name="{name}"><DetectorSettings><Binning>2,2</Binning><EMGain>{gain}</EMGain></DetectorSettings>'
        "</Channel>"
        for name, gain in (("AF647", 200), ("CF568", 0))
    )
    xml = (
        f"<ImageDocument><Metadata><Scaling><Items>{scaling}</Items></Scaling><Information><Image><Dimensions>"
        f"<Channels>{channels}</Channels></Dimensions></Image></Information></Metadata></ImageDocument>"
    ).encode()
    entries = []
    with (directory / "a.czi").open("wb") as file:
        write_header(0)
        write_segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
        for index in np.ndindex(frames.shape[:-2]):
            dimensions = [("X", 0, frames.shape[-1]), ("Y", 0, frames.shape[-2])]
            dimensions += [(code, start, 1) for code, start in zip(codes, index, strict=True)]
            entry = struct.pack("<2siqii6xi", b"DV", 1, file.tell(), 0, compression, len(dimensions))
            entry += b"".join(struct.pack("<4siifi", code.encode(), *span, 0, span[1]) for code, *span in dimensions)
            data = (encode or bytes)(frames[index].tobytes())
            write_segment(b"ZISRAWSUBBLOCK", struct.pack("<iiq", 0, 0, len(data)) + entry.ljust(240, b"\0") + data)
            entries.append(entry)
        write_header(write_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries)))
    return directory / "a.czi"


def write_lif(directory, frames=FRAMES, codes="T", names=("Series001",)):
    """Image N of `names` has the pixels `frames + N`. M is the tile axis, and W the wavelength axis."""

    def pack_text(text):
        return struct.pack("<BI", 0x2A, len(text)) + text.encode("utf-16-le")

    strides = [2 * int(np.prod(frames.shape[index + 1 :])) for index in range(frames.ndim)]
    axes = dict(zip(codes + "YX", zip(frames.shape, strides, strict=True), strict=True))
    channel_count, channel_stride = axes.pop("C", (1, 0))
    channels = "".join(
        f'<ChannelDescription DataType="0" ChannelTag="0" Resolution="16" NameOfMeasuredQuantity="" Min="0" Max="1" '
        f'Unit="" LUTName="{name}" IsLUTInverted="0" BytesInc="{index * channel_stride}" BitInc="0"/>'
        for index, name in enumerate(["Red", "Green"][:channel_count])
    )
    dimensions = "".join(
        f'<DimensionDescription DimID="{" XYZTWA...M".index(code)}" NumberOfElements="{size}" Origin="0" '
        f'Length="{(size - 1) * 1e-7}" Unit="m" BytesInc="{stride}" BitInc="0"/>'
        for code, (size, stride) in axes.items()
    )
    images = "".join(
        f'<Element Name="{name}"><Data><Image><ImageDescription><Channels>{channels}</Channels><Dimensions>{dimensions}'
        f'</Dimensions></ImageDescription></Image></Data><Memory MemoryBlockID="{name}"/></Element>'
        for name in names
    )
    xml = f'<Header Version="2"><Element Name="project"><Children>{images}</Children></Element></Header>'
    with (directory / "a.lif").open("wb") as file:
        file.write(struct.pack("<II", 0x70, 2 * len(xml) + 5) + pack_text(xml))
        for number, name in enumerate(names):
            file.write(struct.pack("<IIBQ", 0x70, 2 * len(name) + 14, 0x2A, frames.nbytes) + pack_text(name))
            file.writelines((part + number).tobytes() for part in frames)
    return directory / "a.lif"


def write_lsm(directory, frames=FRAMES[None, :, None, None], compression=None):
    """`frames` has the axes position, time, z, channel, y and x."""
    info = np.zeros((), tifffile.TIFF.CZ_LSMINFO)
    sizes = zip(("P", "Time", "Z", "Channels", "Y", "X"), frames.shape, strict=True)
    fields = {f"Dimension{name}": size for name, size in sizes} | {"VoxelSizeX": 1e-7, "VoxelSizeY": 1e-7}
    for name, value in (fields | {"MagicNumber": 0x400494C, "StructureSize": info.nbytes, "ScanType": 6}).items():
        info[name] = value
    tags = [(34412, "B", info.nbytes, info.tobytes(), True)]
    with tifffile.TiffWriter(directory / "a.lsm") as tiff:
        for index in np.ndindex(frames.shape[:3]):
            options = {"planarconfig": "separate"} if frames.shape[3] > 1 else {}
            options |= {"photometric": "minisblack", "rowsperstrip": frames.shape[4], "compression": compression}
            tiff.write(frames[index].squeeze(), metadata=None, extratags=() if any(index) else tags, **options)
            tiff.write(np.zeros((3, 8, 8), np.uint8), photometric="rgb", subfiletype=1, metadata=None)
    if frames.shape[3] == 2:  # Zeiss stores two bit depths at an offset, although they fit in the tag
        content, tag = (directory / "a.lsm").read_bytes(), struct.pack("<HHI", 258, 3, 2)
        depths = struct.pack("<2H", 16, 16)
        (directory / "a.lsm").write_bytes(content.replace(tag + depths, tag + struct.pack("<I", len(content))) + depths)
    return directory / "a.lsm"


def write_stk(directory, frames=FRAMES, z_step=0, wavelengths=(0,), name="a.stk"):
    count, height, width = frames.shape
    planes = b"".join(struct.pack("<6I", z_step, 1, 2460000, 20 * index, 2460000, 0) for index in range(count))
    wavelength_table = b"".join(struct.pack("<2I", value, 1) for value in np.resize(wavelengths, count))
    start = 8 + frames.nbytes
    values = struct.pack("<3I", 1, 10, 3) + b"um\0\0"  # 1/10, and a string with its length
    settings = struct.pack("<8I", 3, 1, 4, start, 5, start, 6, start + 8)  # calibrated, x, y, unit
    tables = np.cumsum([start, len(values), len(settings), len(planes), len(wavelength_table)])[1:]
    tags = [(256, 4, 1, width), (257, 4, 1, height), (258, 3, 1, 16), (262, 3, 1, 1), (273, 4, 1, 8)]
    tags += [(278, 4, 1, height), (279, 4, 1, frames[0].nbytes), (33628, 4, 4, tables[0])]
    tags += [(33629, 5, count, tables[1]), (33630, 5, count, tables[2])]
    with (directory / name).open("wb") as file:
        file.write(struct.pack("<2sHI", b"II", 42, tables[3]))
        file.writelines(frame.tobytes() for frame in frames)
        file.write(values + settings + planes + wavelength_table + struct.pack("<H", len(tags)))
        file.write(b"".join(struct.pack("<HHII", *tag) for tag in tags) + bytes(4))
    return directory / name


def write_fits(directory, frames=FRAMES, **cards):
    fits.PrimaryHDU(frames.copy(), fits.Header(cards)).writeto(directory / "a.fits", overwrite=True)
    return directory / "a.fits"


def write_hdf5(directory, frames=FRAMES, attributes=(), **options):
    with h5py.File(directory / "a.h5", "w") as file:
        file.create_dataset("camera/frames", data=frames, **options).attrs.update(attributes)
        file["camera/times"] = np.zeros((len(frames), 2))
    return directory / "a.h5"


def write_imagej_signed(directory, frames=FRAMES, **options):
    metadata = {"axes": "TYX", "cf": 0, "c0": -32768.0, "c1": 1.0, "vunit": "Gray Value"}
    tifffile.imwrite(directory / "a.tif", frames, imagej=True, byteorder=">", metadata=metadata, **options)
    return directory / "a.tif"


def write_image_files(directory, frames=FRAMES[None, None], version=2, tags=()):
    """Write Micro-Manager's separate image files. `frames` has the axes position, channel, time, y and x."""
    names = ["Cy5", "GFP"][: frames.shape[1]]
    info = json.dumps({"PixelSizeUm": 0.1, "ROI": "8-4-26-18", "Binning": 1, "Camera": "Orca", **dict(tags)})
    for position, channel, time in product(*map(range, frames.shape[:3])):
        position_directory = directory / (f"Pos{position}" if len(frames) > 1 else "Default")
        if not position_directory.exists():
            position_directory.mkdir()
            summary = json.dumps({"ChNames": names})
            (position_directory / "metadata.txt").write_text(f'{{\n"Summary": {summary},\n"Coords-')
        name = f"img_channel{channel:03}_position{position:03}_time{time:09}_z000.tif"
        name = name if version == 2 else f"img_{time:09}_{names[channel]}_000.tif"
        tifffile.imwrite(
            position_directory / name, frames[position, channel, time], imagej=True, metadata={"Info": info}
        )
    return directory


def encode_nd2_fields(fields):
    """Return the binary key-value format of nd2's metadata."""
    encoded = b""
    for key, value in fields.items():
        name = (key + "\0").encode("utf-16-le")
        if isinstance(value, dict):
            body = encode_nd2_fields(value)
            code, data = 11, struct.pack("<IQ", len(value), 14 + len(name) + len(body)) + body + bytes(8 * len(value))
        elif isinstance(value, str):
            code, data = 8, (value + "\0").encode("utf-16-le")
        else:
            code, data = (6, struct.pack("<d", value)) if isinstance(value, float) else (2, struct.pack("<i", value))
        encoded += struct.pack("<BB", code, len(key) + 1) + name + data
    return encoded


def write_nd2(directory, frames=FRAMES, loop_count=None, loop_type=1, skipped=(), capturing=""):
    """The loop, over time (type 1) or z (type 4), declares `loop_count` planes. Those in `skipped` are not stored."""

    def write_chunk(name, data):
        offset, name_bytes = file.tell(), 4072 if name.startswith(b"ImageDataSeq") else len(name)
        file.write(struct.pack("<IIQ", 0xABECEDA, name_bytes, len(data)) + name.ljust(name_bytes, b"\0") + data)
        index.append(name + struct.pack("<QQ", offset, len(data)))
        return offset

    (count, height, width), index = frames.shape, []
    attributes = {"uiWidth": width, "uiHeight": height, "uiWidthBytes": 2 * width, "uiComp": 1, "eCompression": 2}
    attributes |= {"uiBpcInMemory": 16, "uiBpcSignificant": 16, "uiSequenceCount": count}
    loop = {"uiCount": loop_count or count, "dStart": 0.0, "dPeriod": 20.0, "dDuration": 0.0}
    loop |= {"dZLow": 0.0, "dZHigh": 1.0, "dZStep": 0.1, "dZHome": 0.0, "iType": 0}
    plane = {
        "sDescription": "Cy5",
        "uiCompCount": 1,
        "uiColor": 255,
        "uiModalityMask": 1,
        "pFluorescentProbe": {"m_sName": "Cy5"},
    }
    picture = {"bCalibrated": 1, "dCalibration": 0.1, "dAspect": 1.0}
    picture |= {"sPicturePlanes": {"uiCount": 1, "uiCompCount": 1, "sPlaneNew": {"a0": plane}}}
    metadata = {
        b"ImageAttributesLV!": {"SLxImageAttributes": attributes},
        b"ImageMetadataLV!": {"SLxExperiment": {"eType": loop_type, "uLoopPars": loop}},
        b"ImageMetadataSeqLV|0!": {"SLxPictureMetadata": picture},
        b"ImageTextInfoLV!": {"SLxImageTextInfo": {"TextInfoItem_6": capturing}},
    }
    with (directory / "a.nd2").open("wb") as file:
        write_chunk(b"ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0".ljust(64, b"\0"))
        for number, frame in enumerate(frames):
            if number not in skipped:
                write_chunk(f"ImageDataSeq|{number}!".encode(), bytes(8) + frame.tobytes())
        for name, fields in metadata.items():
            write_chunk(name, encode_nd2_fields(fields))
        trailer = b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", file.tell())
        write_chunk(b"ND2 FILEMAP SIGNATURE NAME 0001!", b"".join(index[1:]) + trailer)
    return directory / "a.nd2"
