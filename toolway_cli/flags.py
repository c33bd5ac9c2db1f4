"""Flags that several commands share, as groups that a command takes as one parameter."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from toolway.errors import UserError
from toolway.net.ports import Address
from toolway.options import HISTORY_DAYS, HISTORY_MEGABYTES, Tls
from toolway.secrets.secret_files import DEFAULT_DATA_DIR

DATA_DIR = DEFAULT_DATA_DIR
CONFIG_FILES = ("toolway.yaml", "toolway.yml", "toolway.json")
MCP_ADDRESS = "127.0.0.1:8400"
CONTROL_ADDRESS = "127.0.0.1:8401"
RETRIEVAL_ADDRESS = "127.0.0.1:8402"


def flag(text: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar)


def pem(text: str) -> Any:
    return typer.Option(help=text, metavar="FILE", exists=True, dir_okay=False, resolve_path=True)


Json = Annotated[bool, flag("Print JSON, for scripts.", None, "--json")]
DryRun = Annotated[bool, flag("Check and show the changes, but store nothing.", None, "--dry-run")]
TakeOver = Annotated[bool, flag("Overwrite resources that belong to another source.", None, "--take-over")]
Listen = Annotated[str, flag("The address to serve on.", "HOST:PORT")]
DataDir = Annotated[Path, flag("Holds the embedded store, the call history and the indexes.", "DIR")]
LocalDataDir = Annotated[Path | None, flag("The data folder of a local gateway. [default: .toolway]", "DIR")]
Controls = Annotated[str, flag("The control planes.", "HOST:PORT,...")]
Advertise = Annotated[str | None, flag("Where other members reach this one.", "HOST[:PORT]")]
PublicUrl = Annotated[str | None, flag("Where clients reach the gateway.", "URL")]
MetricsListen = Annotated[str | None, flag("Serve Prometheus metrics here.", "HOST:PORT")]
AuditLog = Annotated[str | None, flag("Append audit lines here; - is standard output.", "FILE")]
LogLevel = Annotated[str, flag("debug, info, warning or error.", "LEVEL")]


@dataclass(frozen=True)
class TlsFlags:
    tls_cert: Annotated[Path | None, pem("Certificate for the gRPC and peer links.")] = None
    tls_key: Annotated[Path | None, pem("Its private key.")] = None
    tls_ca: Annotated[Path | None, pem("The authority that signed the other side's certificate.")] = None
    plaintext: Annotated[
        bool, flag("Allow those links without TLS beyond loopback.", None, "--plaintext")
    ] = False

    @property
    def tls(self) -> Tls:
        return key_pair("--tls", Tls(self.tls_cert, self.tls_key, self.tls_ca, self.plaintext))


@dataclass(frozen=True)
class Target(TlsFlags):
    """Which control plane an admin command talks to."""

    control: Annotated[
        str | None, flag("The control planes. [default: that of the local `toolway up`]", "HOST:PORT,...")
    ] = None
    data_dir: LocalDataDir = None


@dataclass(frozen=True)
class CallerFlags:
    """Who calls which gateway, as an agent would."""

    url: Annotated[str | None, flag("The MCP endpoint. [default: the local gateway's]", "URL")] = None
    key: Annotated[str | None, flag("An API key or JWT. [default: the local gateway's]", "KEY")] = None
    identity: Annotated[str | None, flag("Use this identity's key from the config file.", "NAME", "--as")] = (
        None
    )
    data_dir: LocalDataDir = None
    ca: Annotated[Path | None, pem("Trust this authority for HTTPS.")] = None


@dataclass(frozen=True)
class StoreFlags:
    etcd: Annotated[str, flag("Keep config in etcd, not in SQLite.", "URL,...")] = ""
    etcd_prefix: Annotated[str, flag("The prefix of every key in etcd.", "PREFIX")] = "/toolway/"
    etcd_user: Annotated[str | None, flag("The user in etcd.", "NAME")] = None
    etcd_password: Annotated[str | None, flag("Its password. Prefer the variable.", "TEXT")] = None
    etcd_cert: Annotated[Path | None, pem("Client certificate for etcd.")] = None
    etcd_key: Annotated[Path | None, pem("Its private key.")] = None
    etcd_ca: Annotated[Path | None, pem("The authority that signed etcd's certificate.")] = None
    history: Annotated[str, flag("Keep the call history in PostgreSQL. Prefer the variable.", "URL|off")] = ""
    history_days: Annotated[
        float, typer.Option(help="How long the history keeps a call.", metavar="DAYS", min=0.01, max=3660)
    ] = HISTORY_DAYS
    history_megabytes: Annotated[
        int, typer.Option(help="Past this size, its oldest calls are dropped.", metavar="N", min=1)
    ] = HISTORY_MEGABYTES

    def options(self) -> dict[str, Any]:
        return {
            "etcd": split([self.etcd]),
            "etcd_prefix": self.etcd_prefix,
            "etcd_user": self.etcd_user,
            "etcd_password": self.etcd_password,
            "etcd_tls": key_pair("--etcd", Tls(self.etcd_cert, self.etcd_key, self.etcd_ca)),
            "history": self.history,
            "history_days": self.history_days,
            "history_megabytes": self.history_megabytes,
        }


@dataclass(frozen=True)
class EngineFlags:
    milvus: Annotated[str | None, flag("Keep vectors in Milvus: a server or a .db file.", "URI")] = None
    milvus_ca: Annotated[Path | None, pem("The authority that signed Milvus's certificate.")] = None
    lucene: Annotated[str | None, flag("Search words with Lucene, from these jars.", "pyserini|PATH")] = None
    model: Annotated[
        str | None,
        flag(
            "The embedding model: a Hugging Face repository, a folder, a name at --embedding-url, or none.",
            "NAME",
        ),
    ] = None
    embedding_url: Annotated[str | None, flag("Embed at this OpenAI-compatible endpoint.", "URL")] = None
    embedding_key: Annotated[str | None, flag("Its API key. Prefer the variable.", "KEY")] = None

    def options(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass(frozen=True)
class ServingFlags:
    workers: Annotated[int, typer.Option(help="Worker processes on the port.", metavar="N", min=1)] = 1
    label: Annotated[list[str] | None, flag("A label that backends may select.", "KEY=VALUE")] = None
    allowed_origin: Annotated[list[str] | None, flag("Let browsers call from this origin.", "URL")] = None
    listen_cert: Annotated[Path | None, pem("Serve MCP over HTTPS with this certificate.")] = None
    listen_key: Annotated[Path | None, pem("Its private key.")] = None
    listen_ca: Annotated[Path | None, pem("Demand client certificates from this authority.")] = None
    relay_listen: Annotated[str, flag("Where edge workers open their links; port 0 is any.", "HOST:PORT")] = (
        "127.0.0.1:0"
    )
    relay_advertise: Annotated[str | None, flag("Where edge workers reach that port.", "HOST[:PORT]")] = None
    drain_seconds: Annotated[float, flag("How long calls may finish after SIGTERM.", "SECONDS")] = 30
    audit_payloads: Annotated[bool, flag("Audit arguments and results too.", None, "--audit-payloads")] = (
        False
    )
    record_searches: Annotated[
        bool, flag("Record the text of searches for which nothing seemed to fit.", None, "--record-searches")
    ] = False

    def options(self) -> dict[str, Any]:
        return {
            "labels": pairs("--label", split(self.label or ())),
            "allowed_origins": split(self.allowed_origin or ()),
            "listen_tls": key_pair("--listen", Tls(self.listen_cert, self.listen_key, self.listen_ca)),
            "relay_listen": str(Address.parse(self.relay_listen)),
            "relay_advertise": self.relay_advertise,
            "drain_seconds": self.drain_seconds,
            "audit_payloads": self.audit_payloads,
            "record_searches": self.record_searches,
        }


def config_file_here() -> Path | None:
    return next((Path(name) for name in CONFIG_FILES if Path(name).exists()), None)


def key_pair(prefix: str, tls: Tls) -> Tls:
    if (tls.cert is None) != (tls.key is None):
        raise UserError(f"{prefix}-cert and {prefix}-key go together: give both or neither.")
    return tls


def split(values: Iterable[str]) -> tuple[str, ...]:
    """The parts of comma-separated values."""
    return tuple(part.strip() for value in values for part in value.split(",") if part.strip())


def pairs(name: str, values: Iterable[str]) -> dict[str, str]:
    found = {}
    for value in values:
        key, equals, text = value.partition("=")
        if not key or not equals:
            raise UserError(f"{name} takes KEY=VALUE, not {value!r}.")
        found[key] = text
    return found


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each field of the command's dataclass parameters as a flag of its own."""
    declared = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: given.annotation
        for name, given in declared.items()
        if dataclasses.is_dataclass(given.annotation)
    }
    # A flag that two groups have is shown once, and both get it.
    flags = {
        name: given
        for group in groups.values()
        for name, given in inspect.signature(group).parameters.items()
    }
    parameters = [given for name, given in declared.items() if name not in groups] + list(flags.values())

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values[field.name] for field in dataclasses.fields(group)})
        command(**{name: values[name] for name in declared})

    run.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [given.replace(kind=inspect.Parameter.KEYWORD_ONLY) for given in parameters]
    )
    run.__annotations__ = {given.name: given.annotation for given in parameters}
    return run
