"""From a model's name, as people write it, to the GGUF files that it means."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

import huggingface_hub as hub

_HUB_NAME = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?::(?P<tag>[\w.-]+)|/(?:(?:blob|resolve)/main/)?(?P<file>.+\.gguf)(?:\?download=true)?)?"
)
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
_NOT_A_MODEL = re.compile(r"mmproj|^imatrix|^mtp-|^\.", re.IGNORECASE)  # what is published beside one
_OTHER_WEIGHTS = re.compile(r"(pytorch_)?model[^/]*\.(safetensors|bin)")


@dataclass(frozen=True, slots=True)
class Source:
    parts: tuple[str, ...]  # a large model is split into several files
    repository: str | None = None  # without one, the parts are paths on this machine

    def open(self, part: str) -> IO[bytes]:
        """Downloads only what is read."""
        local = hub.try_to_load_from_cache(self.repository, part) if self.repository else part
        if isinstance(local, str):
            return Path(local).open("rb")
        try:
            remote: IO[bytes] = hub.HfFileSystem().open(f"{self.repository}/{part}", "rb")
        except FileNotFoundError as error:  # whose message is only the path
            raise FileNotFoundError("there is no such file, here or on the Hugging Face hub") from error
        return remote

    def download(self) -> "Source":
        if not self.repository:
            return self
        return Source(tuple(hub.hf_hub_download(self.repository, part) for part in self.parts))


def find(model: str) -> Source | None:
    """None for a model that is not GGUF. Raises `ValueError` for a name that means no file, or several."""
    path = Path(model).expanduser()
    if path.is_file():
        return None if path.suffix == ".json" else Source(_parts(str(path)))
    folder, _, tag = (str(path), "", "") if path.is_dir() else str(path).rpartition(":")
    if folder and Path(folder).is_dir():
        chosen = _choose(_files_in(Path(folder)), tag, folder)
        return Source(_parts(str(Path(folder, chosen)))) if chosen else None
    name = _HUB_NAME.fullmatch(model)
    if not name or (name["repository"].endswith(".gguf") and path.parent.is_dir()):
        if path.suffix == ".gguf":
            raise ValueError("there is no such file")
        return None
    repository, tag = name["repository"], name["tag"] or ""
    chosen = name["file"] or _choose(_files_on_hub(repository, tag), tag, repository)
    return Source(_parts(chosen), repository) if chosen else None


def _choose(files: list[str], tag: str, place: str) -> str | None:
    if not tag and any(map(_OTHER_WEIGHTS.fullmatch, files)):
        return None
    ggufs = (file for file in files if file.endswith(".gguf") and not _NOT_A_MODEL.search(PurePosixPath(file).name))
    models = sorted({_parts(file)[0] for file in ggufs})
    tagged = re.compile(rf"(^|[-._/]){re.escape(tag.removesuffix('.gguf'))}\.gguf$", re.IGNORECASE)
    matching = [file for file in models if not tag or tagged.search(_PART.sub("", file))]
    if len(matching) > 1:
        choices = ", ".join(matching)
        raise ValueError(f"it has {len(matching)} GGUF models. Name one, as in {place}/{matching[0]}: {choices}")
    if tag and not matching:
        raise ValueError(f"it has no GGUF file for {tag}" + (f", only {', '.join(models)}" if models else ""))
    return matching[0] if matching else None


def _parts(file: str) -> tuple[str, ...]:
    split = _PART.search(file)
    if not split:
        return (file,)
    return tuple(_PART.sub(f"-{number:05}-of-{split[1]}", file) for number in range(1, int(split[1]) + 1))


def _files_in(folder: Path) -> list[str]:
    """Repositories keep the parts of a split model one folder down."""
    return [path.relative_to(folder).as_posix() for path in (*folder.glob("*"), *folder.glob("*/*.gguf"))]


def _files_on_hub(repository: str, tag: str) -> list[str]:
    downloaded = []
    with suppress(OSError):
        downloaded = _files_in(Path(hub.snapshot_download(repository, local_files_only=True, allow_patterns=[])))
    if not tag and any(name == "tokenizer.json" or _OTHER_WEIGHTS.fullmatch(name) for name in downloaded):
        return downloaded  # it has been used without GGUF, so the hub need not be asked again
    try:
        return hub.list_repo_files(repository)
    except Exception:  # offline, or no such repository, which for a plain name Transformers goes on to report
        if tag and not downloaded:
            raise
        return downloaded
