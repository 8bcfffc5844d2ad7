"""Signing keys, as PEM files: Ed25519, ECDSA or RSA."""

import os
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes, PublicKeyTypes
from securesystemslib.signer import SSlibKey  # type: ignore[attr-defined]

from redteam.atomic import write_text
from redteam.certificate.documents import read_bytes
from redteam.errors import RedteamError

PASSPHRASE = "REDTEAM_KEY_PASSPHRASE"
MIN_RSA_BITS = 2048
_MAX_BYTES = 64 * 1024
_KINDS = "Use Ed25519, ECDSA on P-256, P-384 or P-521, or RSA; `redteam keygen` makes a key."


def read_private_key(path: Path) -> PrivateKeyTypes:
    pem = read_bytes(path, _MAX_BYTES)
    if b"PUBLIC KEY-----" in pem and b"PRIVATE KEY-----" not in pem:
        raise RedteamError(f"{path} is a public key. Signing needs the private one.")
    encrypted = b"BEGIN ENCRYPTED" in pem or b",ENCRYPTED" in pem
    if encrypted and not _passphrase():
        raise RedteamError(f"{path} is encrypted. Put its passphrase in {PASSPHRASE}.")
    try:
        key = serialization.load_pem_private_key(pem, _passphrase() if encrypted else None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        if encrypted:
            raise RedteamError(f"The passphrase in {PASSPHRASE} does not open {path}.") from None
        raise RedteamError(f"{path} is not a PEM private key. {_KINDS}") from None
    _usable(key.public_key(), path)
    return key


def load_public_key(path: Path) -> SSlibKey:
    pem = read_bytes(path, _MAX_BYTES)
    if b"PRIVATE KEY-----" in pem:
        raise RedteamError(
            f"{path} is a private key, which a verifier should not hold. Give the public one: the .pub file "
            "from `redteam keygen`, or the output of `openssl pkey -pubout`."
        )
    try:
        return _usable(serialization.load_pem_public_key(pem), path)
    except (ValueError, UnsupportedAlgorithm):
        raise RedteamError(f"{path} is not a PEM public key. {_KINDS}") from None


def generate_keys(private: Path) -> Path:
    """Write an owner-only Ed25519 key, encrypted if a passphrase is set. Returns its public half's path."""
    if private.is_dir() or private.suffix == ".pub":
        raise RedteamError(f"{private} can't be the private key. Give a file name, such as redteam.key.")
    public = private.with_suffix(".pub")
    for path in (private, public):
        if os.path.lexists(path):
            raise RedteamError(f"{path} already exists, and a key is never overwritten. Choose another name.")
    key, passphrase, pem = ed25519.Ed25519PrivateKey.generate(), _passphrase(), serialization.Encoding.PEM
    lock = serialization.BestAvailableEncryption(passphrase) if passphrase else serialization.NoEncryption()
    private.parent.mkdir(parents=True, exist_ok=True)
    _create(private, key.private_bytes(pem, serialization.PrivateFormat.PKCS8, lock), 0o600)
    _create(
        public, key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo), 0o644
    )
    return public


def public_key_file(private: Path, fallback: Path) -> Path:
    """The `.pub` beside the key if it is that key's, or else `fallback`, which is written."""
    key = read_private_key(private).public_key()
    with suppress(RedteamError):
        if load_public_key(private.with_suffix(".pub")).keyid == _usable(key, private).keyid:
            return private.with_suffix(".pub")
    pem = key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    write_text(fallback, pem.decode())
    return fallback


def _create(path: Path, content: bytes, mode: int) -> None:
    """The mode is set as the file is made, so the secret is never readable by others."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _passphrase() -> bytes:
    return os.fsencode(os.environ.get(PASSPHRASE, ""))


def _usable(key: PublicKeyTypes, path: Path) -> SSlibKey:
    if isinstance(key, rsa.RSAPublicKey) and key.key_size < MIN_RSA_BITS:
        raise RedteamError(f"{path} is an RSA key of {key.key_size} bits. Use at least {MIN_RSA_BITS}.")
    try:
        return SSlibKey.from_crypto(key)
    except ValueError:
        raise RedteamError(f"{path} is a kind of key that redteam can't use. {_KINDS}") from None
