"""TLS on the gRPC port, and TLS and passwords towards etcd."""

import pytest

from tests.support.certificates import authority
from tests.support.control import Client, Follower, allow, control_plane, refused
from tests.support.servers.etcd import Etcd
from toolway.errors import UserError
from toolway.net import rpc
from toolway.options import Tls

pytestmark = pytest.mark.anyio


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
