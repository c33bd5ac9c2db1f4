"""How each service is started. The command line fills these from flags and `TOOLWAY_` variables."""

from dataclasses import dataclass, field
from pathlib import Path

HISTORY_DAYS = 30
# About 20 million calls.
HISTORY_MEGABYTES = 1024


@dataclass(frozen=True, slots=True)
class Tls:
    """PEM files. A listener with `ca` demands client certificates; a client trusts `ca` and shows `cert`."""

    cert: Path | None = None
    key: Path | None = None
    ca: Path | None = None
    # Allow a gRPC or peer port without TLS beyond loopback, where a mesh encrypts for it.
    plaintext: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class ServiceOptions:
    listen: str
    # For the gRPC and peer links, in both directions.
    tls: Tls = Tls()
    metrics_listen: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ControlOptions(ServiceOptions):
    data_dir: Path
    etcd: tuple[str, ...] = ()
    etcd_prefix: str = "/toolway/"
    etcd_tls: Tls = Tls()
    etcd_user: str | None = None
    etcd_password: str | None = field(default=None, repr=False)
    # `toolway up` runs it, and reports when the config file is applied. Members get no config before that.
    under_up: bool = False
    console_listen: str | None = None
    # Where browsers reach the console through a proxy: the allowed `Host` and `Origin`.
    console_url: str | None = None
    # A file to append audit lines to, or "-" for standard output.
    audit_log: str | None = None
    # The call history's PostgreSQL URL, or "off". If empty, it is in SQLite in `data_dir`.
    history: str = field(default="", repr=False)
    history_days: float = HISTORY_DAYS
    history_megabytes: int = HISTORY_MEGABYTES
    # The host, or host and port, at which other control planes ask for its part of the history.
    advertise: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class MemberOptions(ServiceOptions):
    control: tuple[str, ...]
    # The cluster token for a worker, the retrieval token for a retrieval service.
    token: str = field(repr=False)
    # The host, or host and port, at which other members reach this one.
    advertise: str | None = None
    # Where clients reach the gateway: the allowed `Host`, and the audience of JWTs.
    public_url: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerOptions(MemberOptions):
    # For the MCP listener.
    listen_tls: Tls = Tls()
    peer_listen: str = "127.0.0.1:0"
    # Where edge workers open their links to this one, and the host, or host and port, that they dial.
    relay_listen: str = "127.0.0.1:0"
    relay_advertise: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    allow_commands: bool = False
    allowed_origins: tuple[str, ...] = ()
    # A listening socket that the parent shares among its workers, in place of binding `listen`.
    listen_fd: int | None = None
    drain_seconds: float = 30
    audit_log: str | None = None
    audit_payloads: bool = False
    # The lines of searches that met doubt hold their text.
    record_searches: bool = False

    @property
    def base_url(self) -> str:
        """Where clients reach the gateway."""
        return (self.public_url or f"{'https' if self.listen_tls.cert else 'http'}://{self.listen}").rstrip(
            "/"
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class RetrievalOptions(MemberOptions):
    data_dir: Path
    milvus: str | None = field(default=None, repr=False)
    milvus_ca: Path | None = None
    lucene: str | None = None
    # A Hugging Face repository, a folder, the model's name at `embedding_url`, or "none".
    model: str | None = None
    # An OpenAI-compatible endpoint.
    embedding_url: str | None = None
    embedding_key: str | None = field(default=None, repr=False)
