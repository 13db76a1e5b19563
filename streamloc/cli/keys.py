"""`streamloc keys`: create, list and revoke the keys of microscopes on other computers."""

from pathlib import Path
from typing import Annotated

import typer

from streamloc.cli.console import print_line
from streamloc.cli.options import KeysDirectory
from streamloc.core.errors import InputError
from streamloc.live.ingest.keyring import Keyring
from streamloc.server.access import AccessPolicy, Grant


def keys(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="The microscope's name, such as tirf-2")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The key file  [default: NAME.key]")
    ] = None,
    revoke: Annotated[bool, typer.Option("--revoke", help="Revoke the microscope's key and links instead")] = False,
    keys_directory: KeysDirectory = None,
) -> None:
    """Create a key for the microscope NAME, on the computer that runs `streamloc serve`. Without NAME, list them."""
    keyring = Keyring(keys_directory)
    if name is None:
        if revoke or output:
            raise InputError("give the microscope's name too: streamloc keys NAME")
        print_line(f"Keys are in {keyring.directory}. A link is the dashboard's address plus one of these suffixes.")
        for microscope in (None, *keyring.read_public_keys()):
            _print_links(keyring, microscope)
    elif revoke:
        keyring.revoke_key(name)
        print_line(f"Revoked {name}. A running analyzer now interrupts its runs, and refuses its frames and links.")
    else:
        output = output or Path(f"{name}.key")
        print_line(
            f"Wrote {output}." if keyring.issue_key(name, output) else f"{output} already holds the key of {name}."
        )
        print_line("Move it to the camera's computer, keep it secret, and pass it there as --key.")
        print_line("The link for its users is the dashboard's address plus one of these suffixes.")
        _print_links(keyring, name)


def _print_links(keyring: Keyring, microscope: str | None) -> None:
    print_line(f"{microscope or 'All microscopes'}")
    for label, may_change in (("control:  ", True), ("view only:", False)):
        print_line(f"  {label} /#token={AccessPolicy(keyring).create_token(Grant(microscope, may_change))}")
