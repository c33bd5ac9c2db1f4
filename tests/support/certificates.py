"""Certificates for tests of TLS."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from toolway.options import Tls

PEM = serialization.Encoding.PEM


def authority(folder, name):
    """A private CA, and a certificate from it for 127.0.0.1."""
    now, ca_key, key = (
        datetime.datetime.now(datetime.UTC),
        *(ec.generate_private_key(ec.SECP256R1()) for _ in "ab"),
    )

    def certificate(subject, holder, extension):
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={text}") for text in (name, subject))
        times = now - datetime.timedelta(1), now + datetime.timedelta(1)
        builder = x509.CertificateBuilder(
            issuer, subject, holder.public_key(), x509.random_serial_number(), *times
        )
        return builder.add_extension(extension, False).sign(ca_key, hashes.SHA256()).public_bytes(PEM)

    tls = Tls(*(folder / f"{name}.{part}" for part in ("crt", "key", "ca")))
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    tls.ca.write_bytes(certificate(name, ca_key, x509.BasicConstraints(True, None)))
    tls.cert.write_bytes(certificate("member", key, loopback))
    tls.key.write_bytes(
        key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return tls
