"""The self-signed certificate of a dashboard that is open to the network and was given none."""

import logging
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from streamloc.core.errors import InputError
from streamloc.io.output import translate_write_errors
from streamloc.live.ingest.keyring import write_private_file
from streamloc.server.access import LOOPBACK

VALIDITY = timedelta(days=800)  # macOS accepts at most 825 days
RENEWAL_MARGIN = timedelta(days=90)  # so that it does not expire while the server runs
CLOCK_TOLERANCE = timedelta(days=7)  # an offline computer's clock may be behind

log = logging.getLogger(__name__)


def ensure_certificate(directory: Path, hostname: str) -> tuple[Path, Path]:
    """Return the paths of the certificate for `hostname` and of its key. Create both if missing or about to expire."""
    path, key_path = (directory / f"certificate-{hostname}{suffix}" for suffix in (".pem", ".secret"))
    now = datetime.now(UTC)
    if not (path.exists() and key_path.exists() and _read_certificate(path).not_valid_after_utc > now + RENEWAL_MARGIN):
        with translate_write_errors(path):
            path.unlink(missing_ok=True)
            key_path.unlink(missing_ok=True)
        key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
        write_private_file(
            key_path, key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
        write_private_file(path, _sign_certificate(key, hostname, now - CLOCK_TOLERANCE).public_bytes(pem))
    log.info(
        "serving HTTPS with the self-signed certificate %s: accept it in a browser if its SHA-256 fingerprint is %s",
        path,
        _read_certificate(path).fingerprint(hashes.SHA256()).hex(":").upper(),
    )
    return path, key_path


def _read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except OSError, ValueError:
        raise InputError(f"the certificate {path} cannot be read: delete it, so that a new one is created") from None


def _sign_certificate(key: ec.EllipticCurvePrivateKey, hostname: str, start: datetime) -> x509.Certificate:
    serial_number = x509.random_serial_number()
    # OpenSSL looks up a trusted certificate by its subject, so two servers must not share one.
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"streamloc {serial_number:x}")])
    names = map(_build_alternative_name, dict.fromkeys((hostname, "localhost", LOOPBACK)))
    return (
        x509.CertificateBuilder(subject, subject, key.public_key(), serial_number, start, start + VALIDITY)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )


def _build_alternative_name(hostname: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(hostname))
    except ValueError:
        return x509.DNSName(hostname.encode("idna").decode())
