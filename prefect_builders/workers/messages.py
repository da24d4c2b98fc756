"""The kinds of message that a worker process sends to its supervisor."""

from enum import StrEnum


class MessageKind(StrEnum):
    """A call ends with one `RESULT` or `ERROR`. Any number of the others may come before that."""

    NOTE = "note"
    """News from the function that is running, for `Supervision.on_note`."""
    LOG = "log"
    """A log record: the logger's name, the level and the text."""
    REQUEST = "request"
    """A call on an object that stayed with the supervisor. The worker waits for the answer."""
    RESULT = "result"
    ERROR = "error"
