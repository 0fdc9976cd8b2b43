"""Runs a language model from its files, with the requests and responses of the OpenAI API."""

from __future__ import annotations

import json
import os
from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from . import _hetr
from .errors import UsageError
from .placement import Path, Placement, _flags

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

__all__ = ["Engine"]

Body = dict[str, Any]
Chunks = Generator[Body, None, None]
Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]]


class Engine:
    """A model on its devices. Requests from all threads share one batch and its KV cache.

    `fields` are those of the OpenAI API, with the defaults of `hetr serve`. So it samples with a
    random seed unless you set `temperature=0` or `seed`, and `complete` stops after 16 tokens.

    >>> import hetr
    >>> engine = hetr.language.Engine("tiny-llama", devices="cpu:0,cpu:1", split="pipeline")
    >>> body = engine.complete("Once upon a time", max_tokens=4, temperature=0)
    >>> body["usage"]["completion_tokens"], body["choices"][0]["finish_reason"]
    (4, 'length')
    >>> messages = [{"role": "user", "content": "What is 6 times 7?"}]
    >>> only_42 = {"type": "json_schema", "json_schema": {"schema": {"const": 42}}}
    >>> chunks = engine.chat(messages, stream=True, response_format=only_42, temperature=0)
    >>> "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    '42'
    >>> engine.close()
    """

    def __init__(
        self,
        model: Path,
        *,
        context: int | None = None,
        batch: int | None = None,
        cache: int | None = None,
        queue: int | None = None,
        lora: Path | Sequence[Path] | None = None,
        quantize: Literal["int8"] | None = None,
        experts: str | Sequence[str] | None = None,
        **placement: Unpack[Placement],
    ) -> None:
        """The keywords and their defaults are those of `hetr serve`.

        Args:
            model: A GGUF file, a Transformers folder, or an id on Hugging Face.
            context: The most tokens of a prompt and its reply. The default is 8192, or the model's
                if less.
            batch: How many replies are generated at once. The default is 16.
            cache: How many tokens the KV cache holds for all of them. The default is two contexts.
            queue: How many more replies may wait. The default is 128.
            lora: One or more LoRA adapters from PEFT, as folders or ids on Hugging Face.
            quantize: Keeps float weights in a smaller form.
            experts: The devices to divide the experts of a mixture among.
        """
        adapters = [lora] if isinstance(lora, str | os.PathLike) else list(lora or ())
        if experts is not None and not isinstance(experts, str):
            experts = ",".join(experts)
        sizes = {"context": context, "batch": batch, "cache": cache, "queue": queue}
        weights = {"lora": adapters, "quantize": quantize, "experts": experts}
        self._engine = _hetr.Engine(model, {**sizes, **weights}, _flags(placement))

    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **fields: Any) -> Chunks: ...
    @overload
    def chat(self, messages: Messages, *, stream: Literal[False] = ..., **fields: Any) -> Body: ...
    def chat(self, messages: Messages, *, stream: bool = False, **fields: Any) -> Body | Chunks:
        """Returns the body that `/v1/chat/completions` would, or with `stream` its chunks.

        Closing a stream ends its request.
        """
        return self._answer(True, {"messages": messages, "stream": stream, **fields})

    @overload
    def complete(self, prompt: Prompt, *, stream: Literal[True], **fields: Any) -> Chunks: ...
    @overload
    def complete(self, prompt: Prompt, *, stream: Literal[False] = ..., **fields: Any) -> Body: ...
    def complete(self, prompt: Prompt, *, stream: bool = False, **fields: Any) -> Body | Chunks:
        """Returns the body that `/v1/completions` would, or with `stream` its chunks."""
        return self._answer(False, {"prompt": prompt, "stream": stream, **fields})

    def _answer(self, is_chat: bool, body: Body) -> Body | Chunks:
        try:
            text = json.dumps(body, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise UsageError(f"the request is not JSON: {error}") from error
        chunks = self._chunks(self._engine.start(is_chat, text))
        return chunks if body["stream"] else next(chunks)

    def _chunks(self, answer: _hetr.Answer) -> Chunks:
        """As a method, it keeps the engine alive."""
        try:
            while (text := answer.next()) is not None:
                yield json.loads(text)
        finally:
            answer.close()

    def close(self) -> None:
        """Ends its requests and stops its devices. Leaving a `with` block does so too."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
