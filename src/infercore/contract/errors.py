"""Errors whose message is written for the user, and is shown without a traceback."""


class InfercoreError(Exception):
    """The base of every error that infercore raises on purpose.

    Attributes:
        index: Where a call had several prompts, the one that this is about. The message then names it.
    """

    index: int | None = None

    def __str__(self) -> str:
        return super().__str__() if self.index is None else f"prompts[{self.index}]: {super().__str__()}"


class ConfigError(InfercoreError, ValueError):
    """A setting is wrong, or this machine cannot satisfy it."""


class ModelError(InfercoreError):
    """A model cannot be found, read or understood."""


class EngineError(InfercoreError):
    """An engine is missing, cannot run here, or failed during a step."""


class RequestError(InfercoreError, ValueError):
    """One request is wrong. `param` names the field at fault, and `code` the kind of fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class ContextLengthError(RequestError):
    """A prompt does not fit the context. `tokens` is its length, or a lower bound if it was too long to count."""

    def __init__(self, message: str, param: str | None, tokens: int, context_length: int) -> None:
        super().__init__(message, param, "context_length_exceeded")
        self.tokens, self.context_length = tokens, context_length

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.args[0], self.param, self.tokens, self.context_length), vars(self)


class OverloadedError(InfercoreError):
    """The queue is full. The same request may succeed later."""


class UnavailableError(InfercoreError):
    """The model is still loading, has been closed, or needs a machine that is away. Later it may be there."""
