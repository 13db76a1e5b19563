"""The messages of docs/protocol.md. Each is a msgpack header, optionally followed by a binary part."""

import math
import time
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import msgpack
import numpy as np
from pydantic import Field, model_validator

from streamloc.core.camera import Camera
from streamloc.core.errors import InputError, StreamlocError
from streamloc.core.frames import MAX_FRAME_SIZE
from streamloc.core.maps import PixelMaps
from streamloc.core.model import Model
from streamloc.wire.goal import Goal

VERSION = 1
MAX_HEADER_BYTES = 64 << 10  # small, because unpacking can expand a header 70-fold
MAX_PIXEL_BYTES = 16 << 20  # per message
MAX_MAP_BYTES = 128 << 20  # the pixel maps of an 11-megapixel camera
MAX_SHARED_MEMORY_BYTES = 64 << 30
MAX_FRAME_PIXELS = 8192 * 8192
MAX_FRAMES_PER_MESSAGE = 1024
MAX_NAME_LENGTH = 200
HEARTBEAT_S = 0.5  # maximum interval between acks
STORAGE_ERROR_PREFIX = "cannot write the run"  # starts the message of an error after which a `hello` may succeed later

Count = Annotated[int, Field(ge=0, le=2**48)]
SideLength = Annotated[int, Field(ge=1, le=MAX_FRAME_SIZE)]
UnixTime = Annotated[float, Field(ge=0, le=1e11)]
ErrorCode = Literal["malformed", "version", "refused", "no-run", "sequence", "dropped", "failed"]
ReportCause = Literal["read", "command", "manual", "off", "lapsed", "error", "end"]
Text = Annotated[str, Field(max_length=1000)]
SourceMetadata = Annotated[dict[Text, bool | int | float | Text | list[int] | None], Field(max_length=32)]


class ProtocolError(StreamlocError):
    """An error that is reported to the peer as an `Error` message with `code`."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class Message(Model):
    type: ClassVar[str]

    def encode(self) -> bytes:
        header: bytes = msgpack.packb({"type": self.type, **self.model_dump()})
        return header


class LaserLimits(Model):
    """The range of feedback, from `safe` to `ceiling`, in the laser's unit."""

    ceiling: float = Field(le=1e9)
    safe: float = Field(default=0, ge=0)
    whole_numbers: bool = False

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if self.whole_numbers and self.safe % 1:
            raise ValueError(f"safe must be an integer when whole_numbers is set, not {self.safe:g}")
        if self.span < 1e-6:
            raise ValueError(f"ceiling ({self.ceiling:g}) must allow a level above safe ({self.safe:g})")
        return self

    @property
    def span(self) -> float:
        return (math.floor(self.ceiling) if self.whole_numbers else self.ceiling) - self.safe

    def clamp_level(self, level: float) -> float:
        """Return the allowed level closest to `level`, which must be finite."""
        if self.whole_numbers:
            level = min(round(level), math.floor(self.ceiling))
        return float(min(max(level, self.safe), self.ceiling))


class SharedMemoryHandle(Model):
    """Identifies the sender's shared-memory segment to an analyzer on the same computer."""

    name: str = Field(pattern=r"^streamloc-[0-9a-f]{32}$")
    size: int = Field(ge=1, le=MAX_SHARED_MEMORY_BYTES)
    process: Count = 0  # Linux only: the sender's process id
    handle: Count = 0  # Linux only: the memfd's descriptor in that process


class Hello(Message):
    """Opens a run on this connection, or resumes an existing one."""

    type = "hello"
    version: int
    run: str = Field(pattern=r"^[a-z0-9-]{8,36}$")
    name: str = Field(default="", max_length=MAX_NAME_LENGTH)
    camera: Camera
    height: SideLength
    width: SideLength
    dtype: Literal["uint8", "uint16", "float32"]
    source: SourceMetadata = Field(default_factory=dict)
    laser: LaserLimits | None = None
    goal: Goal = Goal()
    armed: bool = False
    memory: SharedMemoryHandle | None = None

    @model_validator(mode="after")
    def _validate_frame_size(self) -> Self:
        if self.height * self.width > MAX_FRAME_PIXELS:
            raise ValueError(
                f"frames of {self.width} x {self.height} are over the limit of {MAX_FRAME_PIXELS:,} pixels"
            )
        return self

    def encode_parts(self) -> list[bytes]:
        """Return the message's parts: the header, then the camera's pixel maps if it has any."""
        return [self.encode(), *([self.camera.maps.planes.tobytes()] if self.camera.maps else [])]

    def check_parts(self, payload_count: int) -> None:
        """Raise `ProtocolError` unless `payload_count` (parts after the header) and the maps' shape are valid."""
        maps = self.camera.maps
        if payload_count != bool(maps) or (maps and (maps.height, maps.width) != (self.height, self.width)):
            raise ProtocolError(
                "malformed",
                "hello must have a second part if and only if camera.maps is set, "
                f"and the maps must have the frames' shape ({self.height}, {self.width})",
            )

    def decode_maps(self, parts: Sequence[memoryview]) -> Self:
        """Return a copy whose camera has the pixel maps in `parts`, the message's parts after the header."""
        if not (maps := self.camera.maps):
            return self
        try:
            maps = PixelMaps(**maps.model_dump(), data=bytes(parts[0]) or b"?")
        except InputError as error:
            raise ProtocolError("malformed", f"bad hello: {error}") from None
        return self.model_copy(update={"camera": self.camera.model_copy(update={"maps": maps})})

    @property
    def pixel_type(self) -> np.dtype[Any]:
        return np.dtype(self.dtype).newbyteorder("<")

    @property
    def frame_bytes(self) -> int:
        return self.height * self.width * self.pixel_type.itemsize


class Frames(Message):
    """Consecutive frames, or a fragment of one frame. Skipped frame numbers count as dropped."""

    type = "frames"
    first: Count
    count: int = Field(default=1, ge=1, le=MAX_FRAMES_PER_MESSAGE)
    times: list[UnixTime] | None = Field(default=None, max_length=MAX_FRAMES_PER_MESSAGE)
    offset: Count = 0
    more: bool = False
    at: Count | None = None  # byte offset of the pixels in shared memory; replaces the second part


class LaserReport(Message):
    """Reports a change of the laser's level, or the end of a feedback turn."""

    type = "laser"
    time_s: UnixTime
    cause: ReportCause
    level: float | None = None  # the level that was read back
    wanted: float | None = None  # the level that was commanded
    frame: Count | None = None  # the `frame` of the command that caused this report
    next_turn: int = Field(default=0, ge=0, le=2**49)  # commands of earlier turns are ignored
    note: str = Field(default="", max_length=MAX_NAME_LENGTH)


class End(Message):
    type = "end"
    offered: Count


class Welcome(Message):
    type = "welcome"
    resume: Count
    credit: int
    max_bytes: int
    shared: bool = False  # whether the analyzer can read the sender's memory
    time_s: UnixTime = Field(default_factory=time.time)


class Ack(Message):
    """Frames below `received` have arrived. Frames below `stored` will not be requested again."""

    type = "ack"
    received: Count
    stored: Count
    credit: int  # limit on the total pixel bytes sent since the welcome
    time_s: UnixTime = Field(default_factory=time.time)


class Feedback(Message):
    """Sets the laser to `level` for `lifetime_s`. A `level` of None selects the safe level and ends the turn."""

    type = "feedback"
    turn: Count  # incremented each time feedback is armed
    level: float | None
    frame: Count  # the newest frame that `level` is based on
    lifetime_s: float = Field(gt=0)


class Ended(Message):
    """The run's final counts: offered = analyzed + dropped."""

    type = "ended"
    offered: Count
    analyzed: Count
    dropped: Count
    localizations: Count
    folder: str


class Error(Message):
    type = "error"
    code: ErrorCode
    message: str


SENDER_MESSAGE_TYPES = (Hello, Frames, LaserReport, End)
ANALYZER_MESSAGE_TYPES = (Welcome, Ack, Feedback, Ended, Error)


def decode_message(header: bytes | memoryview, expected_types: Iterable[type[Message]]) -> Message:
    """Parse and validate `header`. Raise `ProtocolError` unless it is a valid message of one of `expected_types`."""
    fields = _unpack_header(header)
    types_by_name = {message_type.type: message_type for message_type in expected_types}
    type_name = fields.pop("type", None)
    if not isinstance(type_name, str) or type_name not in types_by_name:
        raise ProtocolError("malformed", f"a header's type must be one of {', '.join(types_by_name)}")
    # Check the version first: another version may name the other fields differently.
    if type_name == Hello.type and isinstance(version := fields.get("version"), int) and version != VERSION:
        raise ProtocolError(
            "version",
            f"the sender uses protocol version {version} and the analyzer {VERSION}: update the older of the two",
        )
    try:
        return types_by_name[type_name](**fields)
    except (InputError, TypeError) as error:  # TypeError: a key that is not a string
        raise ProtocolError("malformed", f"bad {type_name} header: {error!s:.500}") from None


def _unpack_header(header: bytes | memoryview) -> dict[str, Any]:
    if len(header) > MAX_HEADER_BYTES:
        raise ProtocolError(
            "malformed",
            f"a header of {len(header):,} bytes is over the limit of {MAX_HEADER_BYTES:,}: "
            "send pixels as the message's second part",
        )
    try:
        fields = msgpack.unpackb(header)
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise ProtocolError("malformed", "a message's first part must be one msgpack map with text keys")
    return fields
