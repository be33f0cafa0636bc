"""A recorded run, in the one shape that the lab works on."""

from dataclasses import dataclass, field

from akv.agent import JsonDict


@dataclass(frozen=True, slots=True)
class Run:
    """A conversation up to its last assistant message: no reply was recorded to what follows that."""

    file_name: str
    format: str
    number: int
    runs_in_file: int
    messages: list[JsonDict]  # OpenAI's. Content is a string, and each call but the last message's has its result
    tools: list[JsonDict] = field(default_factory=list)  # OpenAI's; empty where the log has none
    task: str = ""  # the same for all runs of one task
    name: str = ""  # differs between the runs that were read together
    results_are_user_messages: bool = False
    request_marker: str | None = None  # tells a request from such a result
