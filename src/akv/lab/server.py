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
        # Ask for one rendering under every policy: otherwise only the ones with operations would get the stable one.
        headers = {"AKV-Render": "stable"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
        try:
            url = api_root(base_url)
            with exchange(f"{url}/models", None, headers, timeout_s=30) as response:
                listing = response.read()
        except ValueError as error:
            raise LabError(str(error)) from error
        except BackendError as error:
            hint = "Give its key with --api-key" if error.http_status == 401 else "Is `akv serve` running there?"
            raise LabError(f"{str(error)[:300].rstrip('.')}. {hint}") from error
        try:
            model = json.loads(listing)["data"][0]
            return cls(url, model["id"], model.get("root") or model["id"], int(model["max_model_len"]), headers)
        except (ValueError, LookupError, TypeError) as error:
            raise LabError(f"{url}/models lists no model with its max_model_len. Is that `akv serve`?") from error

    def send(self, payload: JsonDict) -> GenerationResult:
        return send_chat_request(self.url, payload, headers=self.headers)
