"""Finds the model that the options name, downloading it once for each user."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from retrieval_svc.models import ONNX_FILES, POOLING_FILE, TOKENIZER_FILE, Model, OnnxModel, RemoteModel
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
        return RemoteModel(url, name, key)
    folder = Path(name).expanduser()
    return OnnxModel(folder if folder.is_dir() else _download(name, progress))


def _download(repository: str, progress: Progress | None) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    from huggingface_hub import hf_hub_download, list_repo_files, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import tqdm

    # The weights are fetched last, so with them the folder is whole, and the network is not needed.
    for name in ONNX_FILES:
        if isinstance(cached := try_to_load_from_cache(repository, name), str):
            folder = Path(cached.removesuffix(str(Path(name))))
            if (folder / TOKENIZER_FILE).is_file():
                return folder

    class Bar(tqdm):
        """Draws on a terminal, unless `progress` is there to take the figures."""

        def __init__(self, *arguments: Any, **settings: Any) -> None:
            self.done, self.size = settings.get("initial", 0), settings.get("total") or 0
            super().__init__(*arguments, **settings | {"disable": True if progress else None})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> Any:
            self.done += int(n or 0)
            return progress(self.done, self.size) if progress else super().update(n)

    class Hidden(tqdm):
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **settings | {"disable": True})  # type: ignore[no-untyped-call]

    try:
        present = list_repo_files(repository)
        weights = next((name for name in ONNX_FILES if name in present), None)
        if not weights or TOKENIZER_FILE not in present:
            raise UserError(f"{repository} must hold {TOKENIZER_FILE} and one of {', '.join(ONNX_FILES)}")
        if POOLING_FILE in present:
            hf_hub_download(repository, POOLING_FILE, tqdm_class=Hidden)
        folder = Path(hf_hub_download(repository, TOKENIZER_FILE, tqdm_class=Hidden)).parent
        hf_hub_download(repository, weights, tqdm_class=Bar)
    except UserError:
        raise
    except Exception as error:  # The hub's client lets through the errors of several libraries.
        reason = (str(error) or type(error).__name__).splitlines()[0]
        raise UserError(f"cannot download {repository}: {reason}") from error
    return folder
