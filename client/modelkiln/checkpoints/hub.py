"""hf://OWNER/NAME@REVISION/PATH: the files that a call needs of one commit, fetched into huggingface_hub's cache.

That library's own settings apply, such as HF_TOKEN, HF_HOME, HF_ENDPOINT and HF_HUB_OFFLINE.
"""

from __future__ import annotations

import glob
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, TypeGuard
from urllib.parse import unquote

from modelkiln.errors import (
    AuthenticationError,
    FileError,
    InvalidRequestError,
    ModelkilnError,
    NotFoundError,
    UnavailableError,
)
from modelkiln.files import CONFIG_NAME, INDEX_SUFFIX, WEIGHTS_NAMES

EXTRA_FILES = (
    *("generation_config.json", "chat_template.*", "additional_chat_templates/*.jinja"),
    *("tokenizer.*", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    *("vocab.*", "merges.txt", "spiece.model", "sentencepiece*.model", "spm.model", "*.tiktoken", "tekken.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
)
"""Patterns of what goes with a model into a new folder: its generation config, tokenizer and processor."""

_SCHEME = "hf://"
_NAME = re.compile(
    r"hf://(?P<repo>[\w.-]+/[\w.-]+)(@(?P<revision>refs/pr/\d+|[^/@]+))?"
    r"(?P<path>(/(?!\.\.?([/@]|\Z))[^/@\\]+)*)/?(?(revision)|(@(?P<last_revision>[^@]+))?)"
)
_BARE_NAME = re.compile(r"\w[\w.-]*/(?!.*\.(ya?ml|json)$)[\w.-]+")
_CACHED = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})(/.*)?")
_PICKLE = re.compile(r"(?!training_args).*\.(bin|pt|pth|ckpt)")
_CONVERT = "name a revision with safetensors, such as a conversion's @refs/pr/N, or convert it with save_pretrained"


def is_hub_name(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and value.startswith(_SCHEME)


def lacks_scheme(value: object) -> TypeGuard[str]:
    """Whether it reads as OWNER/NAME, the way that transformers names a model, and not as a path."""
    return isinstance(value, str) and bool(_BARE_NAME.fullmatch(value)) and not os.path.lexists(value.partition("/")[0])


def name_of(path: Path) -> str | None:
    """The name, with its commit, that `fetch` gives this path for. None if it is not in the hub's cache."""
    found = _CACHED.fullmatch(path.as_posix())
    return found and "hf://{}/{}@{}{}".format(*found.groups(""))


def fetch(name: str, *, weights: bool = False, extras: bool = False) -> Path:
    """The folder or the file that is named.

    A folder has its config.json, with `weights` the safetensors that transformers would take, and with `extras` the
    `EXTRA_FILES`. A file has those extras beside it, and an index has its shards.
    """
    if not (parsed := _NAME.fullmatch(name)) or not name.isprintable():
        hint = "write hf://OWNER/NAME, then @REVISION for a branch, tag or commit, then /PATH for a file or a folder"
        raise InvalidRequestError(f"{name!r:.300} is not the name of a model on the hub\n  hint: {hint}")
    path = PurePosixPath(parsed["path"].lstrip("/"))
    if _PICKLE.fullmatch(path.name):
        raise InvalidRequestError(f"{name} is a pickle, and pickles are never loaded\n  hint: {_CONVERT}")
    commit = _Commit(name, parsed["repo"], unquote(parsed["revision"] or parsed["last_revision"] or "main"))
    target = commit.download([path, path / CONFIG_NAME]) / path
    is_file = target.is_file()
    if extras:
        commit.download_matching(f"{glob.escape(str(path.parent if is_file else path))}/{each}" for each in EXTRA_FILES)
    if is_file:
        _download_shards(commit, path)
    elif weights:
        _download_shards(commit, _download_weights(commit, path))
    elif not (target / CONFIG_NAME).is_file():
        raise NotFoundError(f"{name} is neither a file nor a folder with a {CONFIG_NAME}")
    return target


class _Commit:
    """The first download resolves the revision, and the others keep to its commit even if the branch moves."""

    root: Path

    def __init__(self, name: str, repo: str, revision: str) -> None:
        try:
            import huggingface_hub.errors
        except ImportError:
            hint = "pip install 'modelkiln[hub]'"
            raise InvalidRequestError(f"{name} needs huggingface_hub, which is not installed\n  hint: {hint}") from None
        self.name, self._repo, self._revision, self._hub = name, repo, revision, huggingface_hub
        self._wanted: list[str] = []

    def download(self, paths: Iterable[PurePosixPath]) -> Path:
        """Downloads those of the files that exist, and returns the commit's folder."""
        return self.download_matching(glob.escape(str(path)) for path in paths)

    def download_matching(self, patterns: Iterable[str]) -> Path:
        from huggingface_hub.utils.tqdm import tqdm

        # The earlier patterns are kept, since the library warns if nothing matches.
        wanted = self._wanted = [*self._wanted, *(pattern.removeprefix("./") for pattern in patterns)]
        is_watched = sys.stderr is not None and sys.stderr.isatty() and any(".safetensors" in each for each in wanted)

        class Bar(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                options |= {} if is_watched else {"disable": True}
                super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

        with self._errors():
            root = self._hub.snapshot_download(
                self._repo, revision=self._revision, allow_patterns=wanted, tqdm_class=Bar
            )
        self.root = Path(root)
        self._revision = self.root.name
        return self.root

    def names_in(self, folder: PurePosixPath) -> list[str]:
        with self._errors():
            paths = map(PurePosixPath, self._hub.HfApi().list_repo_files(self._repo, revision=self._revision))
        return sorted(path.name for path in paths if path.parent == folder)

    def read_field(self, path: PurePosixPath, field: str) -> object:
        """A field of a JSON file. None if the file is absent or malformed, which its next reader reports."""
        with suppress(OSError, ValueError, RecursionError, AttributeError):
            return json.loads((self.root / path).read_bytes()).get(field)
        return None

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Those of its HTTP library have no common base, and differ between releases.
            raise self._translated(error) from None

    def _translated(self, error: Exception) -> ModelkilnError:
        errors, repo, revision = self._hub.errors, self._repo, self._revision
        if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, errors.HfHubHTTPError):
            error = error.__cause__
        log_in = "set HF_TOKEN, or run hf auth login"
        if isinstance(error, errors.GatedRepoError):
            return AuthenticationError(f"{repo} is gated\n  hint: accept its terms on the hub, and {log_in}")
        if isinstance(error, errors.RepositoryNotFoundError):
            return NotFoundError(f"the hub has no model {repo}\n  hint: if it is private, {log_in}")
        if isinstance(error, errors.RevisionNotFoundError):
            hint = "\n  hint: write a / within a revision as %2F" * ("/" in self.name.partition("@")[2])
            return NotFoundError(f"{repo} has no revision {revision!r} on the hub{hint}")
        if isinstance(error, errors.HFValidationError):
            return InvalidRequestError(f"{self.name} is not the name of a model on the hub: {error}")
        if isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
            return UnavailableError(f"{self.name} is not all in the cache, and the hub is offline or cannot be reached")
        match getattr(getattr(error, "response", None), "status_code", None):
            case 404:  # A mirror may not say which.
                return NotFoundError(f"the hub has no model {repo} with a revision {revision!r}")
            case 401 | 403:
                return AuthenticationError(f"the hub refuses access to {repo}\n  hint: {log_in}")
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            return FileError(f"cannot keep {self.name} in the hub's cache: {error}\n  hint: HF_HOME names the folder")
        return UnavailableError(f"cannot fetch {self.name}: {' '.join(str(error).split()):.300}")


def _download_weights(commit: _Commit, folder: PurePosixPath) -> PurePosixPath:
    """The file or the index that transformers would take, or else the only one that there is."""
    named = commit.read_field(folder / CONFIG_NAME, "transformers_weights")
    for name in [named] if isinstance(named, str) and not _PICKLE.fullmatch(named) else WEIGHTS_NAMES:
        if (commit.download([folder / name]) / folder / name).is_file():
            return folder / name
    names = commit.names_in(folder)
    found = [name for name in names if name.endswith(INDEX_SUFFIX)] or [n for n in names if n.endswith(".safetensors")]
    if len(found) == 1:
        commit.download([folder / found[0]])
        return folder / found[0]
    if found:
        problem = f"holds several checkpoints, such as {found[0]} and {found[1]}"
        raise InvalidRequestError(f"{commit.name} {problem}\n  hint: add /FILE to the name, for the one that you mean")
    if pickles := list(filter(_PICKLE.fullmatch, names)):
        problem = f"has its weights only as a pickle, {pickles[0]}, and pickles are never loaded"
        raise InvalidRequestError(f"{commit.name} {problem}\n  hint: {_CONVERT}")
    hint = f"\n  hint: for seeded weights, add /{CONFIG_NAME} to the name" * (CONFIG_NAME in names)
    raise NotFoundError(f"{commit.name} holds no weights{hint}")


def _download_shards(commit: _Commit, index: PurePosixPath) -> None:
    if index.name.endswith(".json") and isinstance(places := commit.read_field(index, "weight_map"), dict):
        shards = {name for name in places.values() if isinstance(name, str) and not _PICKLE.fullmatch(name)}
        commit.download(index.parent / name for name in shards)
