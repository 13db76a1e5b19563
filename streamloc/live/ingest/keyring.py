"""The keys directory: the analyzer's secrets, and the public keys of the microscopes that may send to it."""

import logging
import os
import re
import secrets
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import zmq
from platformdirs import user_data_path
from pydantic import Field

from streamloc.core.errors import InputError
from streamloc.io.output import retry_while_locked, translate_write_errors
from streamloc.wire.key import MICROSCOPE_NAME_PATTERN, Z85, Key, KeyFile, read_key

PUBLIC_KEY_FILE = "microscope-{}.public"

log = logging.getLogger(__name__)


class KeyPair(KeyFile):
    public: Z85
    secret: Z85 = Field(repr=False)


class TokenSeed(KeyFile):
    """The secret from which the dashboard's tokens are derived."""

    seed: str = Field(default_factory=lambda: secrets.token_hex(32), min_length=64, repr=False)


class AuthorizedKey(KeyFile):
    public: Z85


class Keyring:
    """Creates the analyzer's secrets on first use. Public keys are read on every use, so changes need no restart."""

    def __init__(self, directory: Path | None = None) -> None:
        self.directory = (directory or user_data_path("streamloc", appauthor=False) / "keys").absolute()

    @cached_property
    def key_pair(self) -> KeyPair:
        public, secret = _generate_key_pair()
        return read_key(self._ensure_file("analyzer.secret", KeyPair(public=public, secret=secret)), KeyPair)

    @cached_property
    def seed(self) -> str:
        path = self._ensure_file("links.secret", TokenSeed())
        try:
            return read_key(path, TokenSeed).seed
        except InputError:
            raise InputError(f"{path} is damaged or unreadable: delete it, which changes every link") from None

    def read_public_keys(self) -> dict[str, str]:
        """Return the public keys by microscope name. A damaged file is logged and skipped."""
        public_keys = {}
        for path in sorted(self.directory.glob(PUBLIC_KEY_FILE.format("*"))):
            try:
                public_keys[path.stem.removeprefix("microscope-")] = read_key(path, AuthorizedKey).public
            except InputError as error:
                log.warning("%s", error)
        return public_keys

    def is_revoked(self, name: str, public_key: str) -> bool:
        """Return whether microscope `name` now has no key, or another one. A failed read is not a revocation."""
        path = self.directory / PUBLIC_KEY_FILE.format(name)
        try:
            path.stat()
            return read_key(path, AuthorizedKey).public != public_key
        except (OSError, InputError) as error:
            return isinstance(error, FileNotFoundError)

    def issue_key(self, name: str, output: Path) -> bool:
        """Write a new key for microscope `name` to `output`. Return False if `output` already has its key."""
        public_key_path, public = self._get_public_key_path(name), self.read_public_keys().get(name)
        if output.exists():
            with suppress(InputError):
                if read_key(output, Key).public == public:
                    return False
            raise InputError(f"{output} exists: delete it, or pass another name as --output")
        if public_key_path.exists():
            raise InputError(f"{name} already has a key. If that is lost, first run `streamloc keys {name} --revoke`")
        public, secret = _generate_key_pair()
        _write_key_file(output, Key(microscope=name, analyzer=self.key_pair.public, public=public, secret=secret))
        _write_key_file(public_key_path, AuthorizedKey(public=public))
        return True

    def revoke_key(self, name: str) -> None:
        if not (public_key_path := self._get_public_key_path(name)).exists():
            raise InputError(f"{name} has no key in {self.directory}: `streamloc keys` lists those that do")
        with translate_write_errors(public_key_path):
            retry_while_locked(public_key_path.unlink)  # a running analyzer reads it

    def _get_public_key_path(self, name: str) -> Path:
        if not re.fullmatch(MICROSCOPE_NAME_PATTERN, name):
            raise InputError(f"{name!r} cannot name a microscope: use up to 32 of a-z, 0-9 and -, such as tirf-2")
        return self.directory / PUBLIC_KEY_FILE.format(name)

    def _ensure_file(self, name: str, default_content: KeyFile) -> Path:
        if not (path := self.directory / name).exists():
            with translate_write_errors(self.directory):
                self.directory.mkdir(0o700, parents=True, exist_ok=True)
            _write_key_file(path, default_content)
        return path


def _generate_key_pair() -> tuple[str, str]:
    public, secret = zmq.curve_keypair()
    return public.decode(), secret.decode()


def _write_key_file(path: Path, content: KeyFile) -> None:
    write_private_file(path, content.model_dump_json(indent=2).encode() + b"\n")


def write_private_file(path: Path, content: bytes) -> None:
    """Create `path`, readable only by its owner. It must not exist."""
    with translate_write_errors(path), open(path, "xb", opener=partial(os.open, mode=0o600)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
