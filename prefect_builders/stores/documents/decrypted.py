"""Whether this process may hold values that are encrypted in their database.

Nobody can follow such a value through the user's code, or say when the last copy has gone. So from
the first connection that decrypts until the process ends, anything that we did not write ourselves
is kept out of error messages, and temporary files are encrypted.
"""

import threading

_has_connected = threading.Event()


def note_decrypting_connection() -> None:
    _has_connected.set()


def may_hold_decrypted_values() -> bool:
    return _has_connected.is_set()
