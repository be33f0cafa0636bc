"""A running server, as the lab sees it."""

import json
from dataclasses import dataclass, field
from typing import Self

from akv.agent import GenerationResult, JsonDict
from akv.agent.backends import send_chat_request
from akv.agent.backends._http import api_root, exchange
from akv.agent.types import BackendError
from akv.lab.errors import LabError


@dataclass(frozen=True, slots=True)
class Server:
    url: str
    model: str
    root: str  # where the model came from: a Hugging Face name, or a folder on the server's machine
    window_tokens: int
    headers: dict[str, str] = field(repr=False)

    @classmethod
    def connect(cls, base_url: str, api_key: str | None = None) -> Self:
        url, headers = address(base_url, api_key)
        match list_models(url, headers):
            case [{"max_model_len": int(window_tokens)} as card, *_]:
                return cls(url, card["id"], card.get("root") or card["id"], window_tokens, headers)
        raise LabError(f"{url}/models lists no model with its max_model_len. Is that `akv serve`?")

    def send(self, payload: JsonDict) -> GenerationResult:
        return send_chat_request(self.url, payload, headers=self.headers)


def address(base_url: str, api_key: str | None) -> tuple[str, dict[str, str]]:
    """The API's root, and the headers of every request."""
    # Ask for one rendering under every policy: otherwise only the ones with operations would get the stable one.
    headers = {"AKV-Render": "stable"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
    try:
        return api_root(base_url), headers
    except ValueError as error:
        raise LabError(str(error)) from error


def list_models(url: str, headers: dict[str, str], *, optional: bool = False) -> list[JsonDict]:
    """With `optional`, a server that has no such list has no models."""
    try:
        with exchange(f"{url}/models", None, headers, timeout_s=30) as response:
            listing = response.read()
    except ValueError as error:
        raise LabError(str(error)) from error
    except BackendError as error:
        if optional and error.http_status in (404, 405):
            return []
        hint = "Give its key with --api-key" if error.http_status == 401 else "Is `akv serve` running there?"
        raise LabError(f"{str(error)[:300].rstrip('.')}. {hint}") from error
    try:
        return [card for card in json.loads(listing)["data"] if isinstance(card["id"], str)]
    except (ValueError, LookupError, TypeError):
        return []
