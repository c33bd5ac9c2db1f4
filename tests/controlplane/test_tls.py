"""TLS on the gRPC port, and TLS and passwords towards etcd."""

import datetime
import ipaddress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.control import Client, Follower, allow, control_plane, refused
from tests.support.etcd import Etcd
from toolway import rpc
from toolway.errors import UserError
from toolway.options import Tls

pytestmark = pytest.mark.anyio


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


PEM = serialization.Encoding.PEM


async def assert_kept_out(plane, tls):
    client = Client(plane.address, tls)
    async with client.channel:
        with refused("UNAVAILABLE"):
            await client.call("GetStatus")


async def test_with_tls_a_client_must_trust_the_certificate(tmp_path):
    ours, theirs = authority(tmp_path, "ours"), authority(tmp_path, "theirs")
    async with control_plane(tmp_path, tls=Tls(ours.cert, ours.key), client_tls=Tls(ca=ours.ca)) as plane:
        assert (await plane.call("GetStatus")).version
        for tls in (Tls(), Tls(ca=theirs.ca)):
            await assert_kept_out(plane, tls)


async def test_with_mutual_tls_a_token_is_not_enough(tmp_path):
    ours, theirs = authority(tmp_path, "ours"), authority(tmp_path, "theirs")
    async with (
        control_plane(tmp_path, tls=ours, client_tls=ours) as plane,
        Follower(plane, tls=ours) as worker,
    ):
        await worker.holds((await plane.apply(policies=[allow("all")])).version)
        for tls in (Tls(ca=ours.ca), Tls(theirs.cert, theirs.key, ours.ca)):
            await assert_kept_out(plane, tls)


async def test_unusable_tls_files_are_named(tmp_path):
    ours, theirs = authority(tmp_path, "ours"), authority(tmp_path, "theirs")
    for tls, words in [
        (Tls(ours.cert), "given together"),
        (Tls(ours.cert, theirs.key), "theirs.key"),
        (Tls(ours.cert, ours.key, ours.key), "no PEM certificate"),
        (Tls(ours.cert, tmp_path / "absent"), "Cannot read .*absent"),
        (Tls(ca=ours.ca), "needs a certificate"),
    ]:
        with pytest.raises(UserError, match=words):
            rpc.server("127.0.0.1:0", tls)


async def test_etcd_is_reached_with_mutual_tls_and_a_password_whose_token_may_lapse(tmp_path):
    tls = authority(tmp_path, "etcd")
    flags = [
        f"--cert-file={tls.cert}",
        f"--key-file={tls.key}",
        f"--trusted-ca-file={tls.ca}",
        "--client-cert-auth",
    ]
    ctl_flags = [f"--cert={tls.cert}", f"--key={tls.key}", f"--cacert={tls.ca}"]
    with Etcd(flags=[*flags, "--bcrypt-cost=4"], scheme="https", ctl_flags=ctl_flags) as etcd:
        for words in (
            "user add root:root",
            "user grant-role root root",
            "user add toolway:right",
            "role add toolway",
            "role grant-permission toolway --prefix readwrite /toolway/",
            "user grant-role toolway toolway",
            "auth enable",
        ):
            etcd.ctl(*words.split())
        options = {"etcd": etcd.urls, "etcd_tls": tls, "etcd_user": "toolway"}
        with pytest.raises(UserError, match="authentication failed"):
            async with control_plane(tmp_path, etcd_password="wrong", **options):
                pass
        async with (
            control_plane(tmp_path, etcd_password="right", **options) as plane,
            Follower(plane) as worker,
        ):
            plane.config.store._token = "lapsed.1"
            await worker.holds((await plane.apply(policies=[allow("all")])).version)
