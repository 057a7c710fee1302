"""Every error that Perdure raises on purpose. Each message names the cause and the fix."""


class PerdureError(Exception):
    """The base of all of Perdure's errors."""


class ConfigError(PerdureError):
    """An agent, a model, a tool or a component is set up wrongly."""


class InputError(PerdureError):
    """A message, an id or another argument was refused. Nothing was stored."""


class Conflict(InputError):
    """A change came too late: the version, the id or the decision is taken. Nothing was stored."""


class NotFound(PerdureError):
    """No such thread or store."""


class StoreError(PerdureError):
    """The store cannot be opened, read or written. What it acknowledged earlier is kept."""


class NoOutput(PerdureError):
    """`Reply.output` was read from a turn that did not complete."""


class TurnFailed(PerdureError):
    """A turn stopped without an answer. Its work is kept, and `resume` tries it again.

    `cause` is a stable string for programs; the message is for people.
    """

    def __init__(self, message: str, cause: str, thread: str) -> None:
        super().__init__(message, cause, thread)
        self.cause = cause
        self.thread = thread

    def __str__(self) -> str:
        return str(self.args[0])
