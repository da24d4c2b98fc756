"""Blocks of values in a temporary file, which only this process reads again."""

import os
import pickle
from typing import IO, Any, NamedTuple

from prefect_builders.stores.documents.decrypted import may_hold_decrypted_values

NONCE_BYTES = 12
_KEY = os.urandom(32)  # It is never stored, so what stays on the disk cannot be read afterwards.


class _EncryptedBlock(NamedTuple):
    """A block that was encrypted, because it may hold the values of encrypted fields."""

    nonce: bytes
    data: bytes


def write_block(block: Any, file: IO[bytes]) -> None:
    """Append a value to the file. It is encrypted if it may hold decrypted fields."""
    if may_hold_decrypted_values():
        nonce = os.urandom(NONCE_BYTES)
        data = pickle.dumps(block, pickle.HIGHEST_PROTOCOL)
        block = _EncryptedBlock(nonce, _cipher().encrypt(nonce, data, None))
    pickle.dump(block, file, pickle.HIGHEST_PROTOCOL)


def read_block(file: IO[bytes]) -> Any:
    """Read the value that `write_block` wrote at the file's present position."""
    block = pickle.load(file)
    if isinstance(block, _EncryptedBlock):
        return pickle.loads(_cipher().decrypt(block.nonce, block.data, None))
    return block


def _cipher() -> Any:
    # pymongo needs this package for decrypting. Other processes need not wait for its import.
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    return AESGCM(_KEY)
