"""Finds the model that the options name, downloading it once for each user."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from retrieval_svc.embedding.encoders import CONFIG_FILE
from retrieval_svc.embedding.models import (
    POOLING_FILE,
    TOKENIZER_FILE,
    WEIGHT_FILES,
    LocalModel,
    Model,
    is_part_of,
)
from toolway.errors import UserError

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
NO_MODEL = "none"

# Takes the bytes so far, and the bytes in all.
Progress = Callable[[int, int], object]


def check_model(name: str | None, url: str | None) -> None:
    """Refuses at once what no retry can mend."""
    if url and not url.startswith(("http://", "https://")):
        raise UserError(f"--embedding-url must start with http:// or https://, and {url!r} does not.")
    if url and not name:
        raise UserError("--embedding-url needs --model, the name of the model at that endpoint.")
    if url or not name or name == NO_MODEL or Path(name).expanduser().is_dir():
        return
    if name.startswith((".", "/", "~")) or name.count("/") != 1:
        raise UserError(
            f"--model {name} is neither a folder nor a Hugging Face name such as {DEFAULT_MODEL}."
        )


def open_model(
    name: str | None = None, url: str | None = None, key: str | None = None, progress: Progress | None = None
) -> Model:
    check_model(name, url)
    name = name or DEFAULT_MODEL
    if url:
        from retrieval_svc.embedding.remote import RemoteModel

        return RemoteModel(url, name, key)
    folder = Path(name).expanduser()
    if folder.is_dir():
        return LocalModel(folder)
    with _hub(name) as hub:
        tokenizer = _cached(hub, name, TOKENIZER_FILE)
    # A model that loads from the cache is whole, and the network is not needed.
    with contextlib.suppress(UserError):
        if tokenizer:
            return LocalModel(tokenizer.parent)
    return LocalModel(_download(name, progress))


def download_tokenizer(repository: str) -> Path:
    with _hub(repository) as hub:
        return _cached(hub, repository, TOKENIZER_FILE) or _fetch(hub, repository, TOKENIZER_FILE, _unseen)


def _download(repository: str, progress: Progress | None) -> Path:
    with _hub(repository) as hub:
        present = hub.list_repo_files(repository)
        weights = next((name for name in WEIGHT_FILES if name in present), None)
        if not weights or TOKENIZER_FILE not in present:
            raise UserError(f"it must hold {TOKENIZER_FILE} and one of {', '.join(WEIGHT_FILES)}")
        for name in {POOLING_FILE, CONFIG_FILE}.intersection(present):
            _fetch(hub, repository, name, _unseen)
        tokenizer = _fetch(hub, repository, TOKENIZER_FILE, _unseen)
        # The weights come last, so that no model loads without its pooling file.
        for name in (name for name in present if is_part_of(weights, name)):
            _fetch(hub, repository, name, progress)
        return tokenizer.parent


@contextlib.contextmanager
def _hub(repository: str) -> Iterator[ModuleType]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    import huggingface_hub

    huggingface_hub.set_client_factory(_hub_client)
    try:
        yield huggingface_hub
    except Exception as error:  # The hub's client lets through the errors of several libraries.
        reason = (str(error) or type(error).__name__).splitlines()[0]
        raise UserError(f"cannot download {repository}: {reason}") from error


def _hub_client() -> Any:
    """The hub's own client would read the proxy variables by other rules than the rest of toolway."""
    from huggingface_hub import constants, errors, is_offline_mode
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
    from yarl import URL

    from toolway.net.proxies import proxy_for

    def stay_offline(request: object) -> None:
        if is_offline_mode():
            raise errors.OfflineModeIsEnabled("HF_HUB_OFFLINE is set")

    proxy = proxy_for(URL(constants.ENDPOINT))
    transport = httpx.HTTPTransport(proxy=str(proxy) if proxy else None)
    hooks = {"request": [stay_offline]}
    return httpx.Client(transport=transport, event_hooks=hooks, follow_redirects=True, timeout=None)


def _cached(hub: ModuleType, repository: str, name: str) -> Path | None:
    found = hub.try_to_load_from_cache(repository, name)
    return Path(found) if isinstance(found, str) else None


def _fetch(hub: ModuleType, repository: str, name: str, progress: Progress | None) -> Path:
    """Without `progress`, the hub's client draws a bar of its own on a terminal."""
    if progress is None:
        return Path(hub.hf_hub_download(repository, name))
    from huggingface_hub.utils.tqdm import tqdm

    report = progress

    class Reporter(tqdm):
        def __init__(self, **settings: Any) -> None:
            self.done, self.size = settings.get("initial", 0), settings.get("total") or 0
            super().__init__(**settings | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.done += int(n or 0)
            report(self.done, self.size)

    return Path(hub.hf_hub_download(repository, name, tqdm_class=Reporter))


def _unseen(done: int, size: int) -> None:
    pass
