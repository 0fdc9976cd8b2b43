"""What hetr raises, and warns of."""


class Error(RuntimeError):
    """Any failure of hetr."""


class UsageError(Error, ValueError):
    """An argument or a setting makes no sense. Nothing has changed."""


class OutOfRangeError(Error, IndexError):
    """An index or a label is out of range. The call has changed nothing."""


class UnsupportedError(Error, NotImplementedError):
    """The model or the optimizer does something that hetr cannot honour."""


class LaunchError(Error):
    """The devices did not start, or one of them or another rank has failed."""


class PerformanceWarning(UserWarning):
    """The results are right, but something makes each call slow."""
