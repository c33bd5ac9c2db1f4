"""A backend's `tls` settings as a client's TLS context."""

import ssl
import tempfile

from toolway.v1.backend_pb2 import BackendTls


def backend_context(tls: BackendTls) -> ssl.SSLContext:
    """`ca` replaces the system's authorities. Raises ssl.SSLError for an invalid certificate or key."""
    # Bundles carry comments in any script, which OpenSSL takes only from files.
    context = ssl.create_default_context(cadata=tls.ca.value.encode("ascii", "ignore").decode() or None)
    if tls.cert.value:
        with tempfile.NamedTemporaryFile() as pem:
            pem.write(f"{tls.cert.value}\n{tls.key.value}".encode())
            pem.flush()
            context.load_cert_chain(pem.name, password="")
    return context
