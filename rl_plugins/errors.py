"""The exceptions that callers may catch by name."""


class NonFiniteError(ValueError):
    """An observation, reward, loss or gradient was NaN or infinite. No weight has been changed by it."""


class ModelFileError(ValueError):
    """A file is corrupt, of another format or a newer version, or needs a value that was not supplied."""


class WorkerError(RuntimeError):
    """A worker process raised an error, whose traceback is in the message, or died."""
