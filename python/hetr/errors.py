"""What hetr raises, and warns of."""


class Error(RuntimeError):
    """The base class of hetr's exceptions.

    >>> import hetr
    >>> try:
    ...     hetr.onnx.load("absent.onnx")
    ... except hetr.Error as error:
    ...     print(error)
    absent.onnx: ...
    """


class UsageError(Error, ValueError):
    """An argument or a setting is invalid. The call has changed nothing.

    >>> import hetr
    >>> hetr.onnx.load("model.onnx", precision="f8")
    Traceback (most recent call last):
    hetr.errors.UsageError: ... there is no precision "f8"; use f32 or bf16
    """


class OutOfRangeError(Error, IndexError):
    """An index or a label is out of range. The call has changed nothing.

    >>> import hetr, torch
    >>> hetr.compile(torch.nn.Embedding(10, 4))(torch.tensor([10]))
    Traceback (most recent call last):
    hetr.errors.OutOfRangeError: ...
    """


class UnsupportedError(Error, NotImplementedError):
    """The model or the optimizer does something that hetr does not support.

    >>> import hetr, torch
    >>> model = torch.nn.Linear(4, 2)
    >>> hetr.train_step(model, torch.optim.RMSprop(model.parameters()))
    Traceback (most recent call last):
    hetr.errors.UnsupportedError: hetr runs torch.optim's SGD, Adam and AdamW, not ...RMSprop
    """


class LaunchError(Error):
    """The devices did not start, or one of them or another rank has failed.

    >>> import hetr
    >>> hetr.onnx.load("model.onnx", nodes=[])
    Traceback (most recent call last):
    hetr.errors.LaunchError: the job did not start: the list of nodes is empty
    """


class PerformanceWarning(UserWarning):
    """The results are right, but something makes each call slow, such as repeated compilation.

    >>> import hetr, warnings
    >>> warnings.simplefilter("error", hetr.PerformanceWarning)  # raise it instead
    """
