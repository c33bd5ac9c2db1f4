"""gRPC channels and servers, set up the same way in every process."""

import os
import ssl
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

# gRPC's core logs each closed connection, and its fork handlers stall a process that starts children.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc

from toolway.errors import UserError
from toolway.net.ports import STRANGER_SECONDS, Address, bind, is_loopback, require_tls
from toolway.options import Tls
from toolway.secrets.cluster_tokens import values

# An apply carries every local document of a file, and a first delta every catalog.
MAX_MESSAGE_BYTES = 1024 * 1024 * 1024
# The largest request that a server reads before it has checked a token.
MAX_STRANGER_BYTES = 1024 * 1024

Options = Sequence[tuple[str, int | str]]

_SHARED: dict[str, int | str] = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.max_send_message_length": MAX_MESSAGE_BYTES,
    # Pings clear away dead connections, after gRPC's default of a minute. A shorter wait would break slow
    # links, where the answer to a ping queues behind data. So each call needs a deadline of its own.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
}
_CHANNEL = _SHARED | {
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # Despite its name, this is how long one attempt to connect may take.
    "grpc.min_reconnect_backoff_ms": 5000,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    "grpc.use_local_subchannel_pool": 1,
    # Of a name with several addresses, a new channel must be able to reach another than the last one did.
    "grpc.service_config": '{"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": true}}]}',
    # HTTPS_PROXY is meant for backends. These links stay inside the cluster.
    "grpc.enable_http_proxy": 0,
    # A refused apply lists its faults in the status message, which travels as metadata.
    "grpc.max_metadata_size": 1024 * 1024,
}
_SERVER = _SHARED | {
    # Otherwise two servers share a port in silence.
    "grpc.so_reuseport": 0,
    "grpc.http2.min_ping_interval_without_data_ms": 1000,
    "grpc.http2.max_ping_strikes": 0,
}


def bearer(token: str) -> tuple[tuple[str, str], ...]:
    """Call metadata. Of a comma-separated list it sends the first."""
    return tuple(("authorization", f"Bearer {value}") for value in values(token)[:1])


def token_of(context: grpc.aio.ServicerContext[Any, Any]) -> str | None:
    """The caller's bearer token: None without the header, and empty if it holds something else."""
    for key, value in context.invocation_metadata() or ():
        if key == "authorization":
            scheme, _, token = str(value).partition(" ")
            return token.strip() if scheme.lower() == "bearer" else ""
    return None


def channel(address: str, tls: Tls, options: Options = ()) -> grpc.aio.Channel:
    """Uses TLS if `tls` names a CA or a certificate. Beyond loopback it does so unless `tls.plaintext`."""
    target = Address.parse(address)
    host, address = target.host, str(target)
    settings = list((_CHANNEL | dict(options)).items())
    if not (tls.ca or tls.cert) and (tls.plaintext or is_loopback(host) or host in ("0.0.0.0", "::")):
        return grpc.aio.insecure_channel(address, settings)
    return secure_channel(address, tls, options)


def secure_channel(address: str, tls: Tls, options: Options = ()) -> grpc.aio.Channel:
    ca, key, cert = _read_pem(tls)
    settings = list((_CHANNEL | dict(options)).items())
    return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(ca, key, cert), settings)


def server(
    listen: str,
    tls: Tls,
    services: Sequence[str] = (),
    options: Options = (),
    knows: Callable[[grpc.aio.ServicerContext[Any, Any]], bool] | None = None,
    stranger_seconds: float = STRANGER_SECONDS,
) -> tuple[grpc.aio.Server, int]:
    """A bound server that is not started yet, and its port. Health and reflection name `services`.

    `knows` tells whether a call has a token. Only a server that has it takes large messages.
    """
    from toolway.net.rpc_strangers import Strangers

    address = Address.parse(listen)
    require_tls(address, tls, "gRPC")
    if tls.ca and not tls.cert:
        raise UserError(f"To check client certificates, {listen} needs a certificate and key of its own.")
    limits = {
        "grpc.max_receive_message_length": MAX_MESSAGE_BYTES if knows else MAX_STRANGER_BYTES,
        "grpc.server_handshake_timeout_ms": int(stranger_seconds * 1000),
        # A client whose idle connection was closed opens another at its next call.
        "grpc.max_connection_idle_ms": int(2 * stranger_seconds * 1000),
    }
    strangers = Strangers(services, stranger_seconds, knows)
    made = grpc.aio.server(interceptors=[strangers], options=list((_SERVER | limits | dict(options)).items()))
    strangers.add_health_and_reflection(made)
    ca, key, cert = _read_pem(tls)
    # gRPC does not say why a bind failed.
    bind(address, "gRPC").close()
    try:
        if key and cert:
            credentials = grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=ca is not None)
            return made, made.add_secure_port(str(address), credentials)
        return made, made.add_insecure_port(str(address))
    except RuntimeError as error:
        raise UserError(f"Cannot listen on {address}: {error}") from None


def _read_pem(tls: Tls) -> tuple[bytes | None, bytes | None, bytes | None]:
    """The CA, key and certificate. gRPC takes any bytes and fails later without a reason, so check them."""
    if bool(tls.cert) != bool(tls.key):
        raise UserError("A TLS certificate and its key must be given together.")

    def read(path: Path | None) -> bytes | None:
        try:
            return path.read_bytes() if path else None
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None

    found = read(tls.ca), read(tls.key), read(tls.cert)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if tls.ca:
            context.load_verify_locations(tls.ca)
    except ssl.SSLError:
        raise UserError(f"{tls.ca} holds no PEM certificate.") from None
    try:
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key, password="")
    except ssl.SSLError:
        raise UserError(
            f"{tls.cert} and {tls.key} are not a PEM certificate and its unencrypted key."
        ) from None
    return found
