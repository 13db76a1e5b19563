"""The key file from `streamloc keys`, which authenticates a microscope to an analyzer on another computer."""

import json
import os
from pathlib import Path
from typing import Annotated, Literal

import zmq
from pydantic import AfterValidator, Field
from zmq.utils import z85

from streamloc.core.errors import InputError
from streamloc.core.model import Model

MAX_FILE_BYTES = 4096
MICROSCOPE_NAME_PATTERN = r"[a-z0-9][a-z0-9-]{0,31}"


def _validate_z85(key: str) -> str:
    try:
        z85.decode(key)
    except Exception:  # z85.decode also raises KeyError and struct.error
        raise ValueError("not a Z85-encoded key") from None
    return key


Z85 = Annotated[str, Field(min_length=40, max_length=40), AfterValidator(_validate_z85)]


class KeyFile(Model):
    format: Literal[1] = 1


class Key(KeyFile):
    microscope: str = Field(pattern=f"^{MICROSCOPE_NAME_PATTERN}$")
    analyzer: Z85  # the analyzer's public key
    public: Z85
    secret: Z85 = Field(repr=False)

    def enable_curve(self, socket: zmq.Socket[bytes]) -> None:
        """Make `socket` a CURVE client, which encrypts its traffic and connects only to this key's analyzer."""
        socket.curve_serverkey = self.analyzer.encode()
        socket.curve_publickey = self.public.encode()
        socket.curve_secretkey = self.secret.encode()


def read_key[KeyFileT: KeyFile](path: str | os.PathLike[str], key_type: type[KeyFileT]) -> KeyFileT:
    """Read `path` as a `key_type`, or raise `InputError`. The error never quotes the file, which holds a secret."""
    try:
        with Path(path).open("rb") as file:
            return key_type(**json.loads(file.read(MAX_FILE_BYTES)))
    except OSError as error:
        raise InputError(f"cannot read the key {path} ({error.strerror}): `streamloc keys NAME` makes one") from None
    except ValueError, TypeError, RecursionError:
        raise InputError(f"{path} is damaged, or another kind of file: `streamloc keys NAME` makes a key") from None
