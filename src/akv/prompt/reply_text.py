"""From generated tokens to text, a token at a time."""

import codecs
from collections.abc import Iterable

from akv.prompt.vocabulary import Vocabulary


class ReplyText:
    """Gives out text as soon as it is certain: whole characters that cannot be the start of a stop string.

    The text ends before the first stop string to be completed, so it does not depend on where tokens are cut.
    It is decoded from bytes because tokenizers' `DecodeStream` cannot give up an unfinished character at the end.
    """

    def __init__(self, vocabulary: Vocabulary, stop: Iterable[str] = ()):
        self._vocabulary = vocabulary
        self._stop = [text for text in stop if text]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._padding = b" " if vocabulary.pads_first_word else b""
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        if token in self._vocabulary.silent_tokens:
            return ""
        data = self._vocabulary.token_bytes(token).removeprefix(self._padding)
        self._padding = b""
        return self._release(self._decoder.decode(data))

    def finish(self) -> str:
        """Whatever was held back, now that nothing follows it."""
        return self._release(self._decoder.decode(b"", final=True)) + self._held

    def _release(self, new_text: str) -> str:
        if self.stopped:
            return ""
        text = self._held + new_text
        matches = [(start + len(stop), start) for stop in self._stop if (start := text.find(stop)) >= 0]
        if matches:
            self.stopped, self._held = True, ""
            return text[: min(matches)[1]]
        certain = next((start for start in range(len(text)) if self._may_stop(text[start:])), len(text))
        self._held = text[certain:]
        return text[:certain]

    def _may_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stop)
