"""Replays a recorded run, so that every policy and server gets the same work."""

from collections.abc import Callable
from dataclasses import dataclass

from akv.agent import JsonDict
from akv.agent.types import BackendError
from akv.lab.conversation import Conversation, Turn
from akv.lab.errors import LabError
from akv.lab.traces import Run
from akv.prompt import PromptError, Renderer


@dataclass(frozen=True, slots=True)
class RecordedReply:
    message_id: int
    tokens: int


class Replay:
    """A request was made before each recorded reply. Each generates as many tokens as that reply has."""

    def __init__(self, run: Run, conversation: Conversation, count_reply: Callable[[JsonDict], int]) -> None:
        self.run = run
        self.conversation = conversation
        try:
            self.plan = [
                RecordedReply(message_id, count_reply(message))
                for message_id, message in enumerate(run.messages)
                if message_id > 0 and message["role"] == "assistant"
            ]
        except PromptError as error:
            raise LabError(f"cannot count the tokens of the recorded replies: {error}") from error
        self.turns: list[Turn] = []
        self.error: BackendError | LabError | None = None

    def step(self) -> Turn | None:
        """Runs the next turn. Returns None at the end of the run, or after setting `error`."""
        if self.error or len(self.turns) == len(self.plan):
            return None
        reply = self.plan[len(self.turns)]
        try:
            turn, _ = self.conversation.ask(self.run.messages[: reply.message_id], reply.tokens, ignore_eos=True)
        except (BackendError, LabError) as error:
            self.error = error
            return None
        self.turns.append(turn)
        return turn


def load_renderer(model: str) -> Renderer:
    try:
        return Renderer.load(model)
    except PromptError as error:
        reason = str(error).rstrip(".")
        raise LabError(f"{reason}. Name the model's Hugging Face repository or folder with --tokenizer") from error
