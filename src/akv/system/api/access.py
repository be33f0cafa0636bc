"""API keys."""

import hashlib
from collections.abc import Iterable, Mapping

from akv.system.api.errors import ApiError


class Keys:
    """With no keys, everyone is let in as one tenant."""

    def __init__(self, keys: Iterable[str]):
        self._tenants = frozenset(_tenant(key.encode()) for key in keys)

    def tenant_of(self, headers: Mapping[str, str]) -> str:
        """A name for the caller's own part of the cache. Digests are compared, so timing tells nothing of a key."""
        if not self._tenants:
            return ""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if (tenant := _tenant(key.strip().encode("latin-1"))) in self._tenants:  # as Starlette decoded it
                return tenant
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        raise ApiError(message, code="invalid_api_key", status=401, headers={"WWW-Authenticate": "Bearer"})


def _tenant(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
