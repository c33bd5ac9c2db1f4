"""Backend names, made from whatever a backend was called before."""

import re
import unicodedata
from collections.abc import Container, Sequence
from urllib.parse import urlsplit

MAX_LENGTH = 32
# Words of a package, file or host name that say nothing of what it serves.
FILLER = {"mcp", "server", "api", "www", "openapi", "swagger", "rest", "main", "index", "spec", "docs"}
LAUNCHERS = {"npx", "bunx", "uvx", "uv", "pipx", "node", "deno", "bun", "python", "docker", "podman", "java"}
SUBCOMMANDS = {"run", "tool", "dlx", "exec"}
# The word after one of these is not the program.
FLAGS_WITH_VALUE = {
    "-e",
    "--env",
    "-v",
    "--volume",
    "-p",
    "--name",
    "--mount",
    "--from",
    "--with",
    "--directory",
}


def valid(text: str, taken: Container[str] = ()) -> str:
    letters = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower()
    name = "-".join(re.findall(r"[a-z0-9]+", letters))
    name = (name if name[:1].isalpha() else f"backend-{name}")[:MAX_LENGTH].rstrip("-")
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name[: MAX_LENGTH - len(str(number)) - 1].rstrip('-')}-{number}"
    return candidate


def telling(*candidates: str) -> str:
    """The first that is more than filler, without its filler."""
    for text in candidates:
        words = [word for word in re.findall(r"[^\W_]+", text.lower()) if word not in FILLER]
        if words := [word for word in words if not re.fullmatch(r"v?\d+", word)]:
            return valid("-".join(words[:3]))
    return "backend"


def of_url(url: str) -> str:
    parts = urlsplit(url)
    labels = (parts.hostname or "").split(".")
    return telling(*labels[:-1] or labels, *parts.path.split("/"), "local")


def of_command(words: Sequence[str]) -> str:
    for before, word in zip(["", *words], words, strict=False):
        program = re.sub(r"[\d.]+$", "", word.rpartition("/")[2])
        if not (word.startswith("-") or before in FLAGS_WITH_VALUE or program in LAUNCHERS | SUBCOMMANDS):
            path = re.sub(r"(?<=.)[@:=][^/]*$|\.(py|[cm]?js|ts|jar|sh)$", "", word)
            return telling(
                *(part for part in reversed(path.split("/")) if part not in ("dist", "build", "src"))
            )
    return "backend"
