"""The Helm chart, as `helm template` renders it, and the systemd unit of a worker that joins it."""

import datetime
import ipaddress
import json
import re
import secrets
import shlex
import socket
import ssl
import subprocess
import sys
from fnmatch import fnmatch

import httpx
import kubernetes_validate
import pytest
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.containers import DEPLOY, Agent, Network, answers, deploy_tool
from tests.support.control import allow, identity
from tests.support.gateway import TOKENS, TOOLWAY, toolway
from tests.support.needs import program
from tests.support.servers.scripted import Scripted
from toolway.version import VERSION
from toolway_cli.main import command

IMAGE = {"image": {"repository": "example/toolway"}}
SMALL = IMAGE | {"tls": {"secretName": "links"}, "retrieval": {"replicas": 1}}
MESH = IMAGE | {
    "tls": {"plaintext": True},
    "worker": {"autoscaling": {"enabled": False}, "replicas": 3, "drainSeconds": 120},
    "retrieval": {"storage": {"size": ""}},
}
EVERYTHING = {
    "image": {"repository": "example/toolway", "tag": "1", "pullSecrets": [{"name": "pull"}]},
    "tls": {"issuer": {"name": "ca", "kind": "ClusterIssuer"}},
    "env": [{"name": "OTEL_SERVICE_NAME", "value": "a: b"}],
    "etcd": {
        "endpoints": ["https://etcd-0:2379", "https://etcd-1:2379"],
        "authSecretName": "etcd-user",
        "tlsSecretName": "etcd-tls",
        "clientCertificate": True,
    },
    "control": {"replicas": 3, "consoleUrl": "https://console.example.com", "podAnnotations": {"a": "b"}},
    "retrieval": {"imageTag": "engines", "args": ["--lucene=pyserini"], "storage": {"className": "fast"}},
    "worker": {
        "tlsSecretName": "public",
        "relay": {"host": "relay.example.com"},
        "podSpec": {"nodeSelector": {"pool": "edge"}},
    },
    "ingress": {"host": "mcp.example.com", "className": "any", "tlsSecretName": "host"},
    "podMonitor": {"enabled": True},
}
# Of other projects' custom resources, whose schemas Kubernetes does not hold.
CUSTOM = ("Certificate", "PodMonitor")
UNIT = DEPLOY / "systemd/toolway-worker.service"


def helm(values):
    words = ["template", "prod", DEPLOY / "helm/toolway", "--namespace=tools", "--values=-"]
    return subprocess.run(
        [deploy_tool("helm"), *words], input=json.dumps(values), capture_output=True, text=True
    )


def render(values):
    done = helm(values)
    assert done.returncode == 0, done.stderr
    return list(filter(None, yaml.safe_load_all(done.stdout)))


def of_kind(objects, *kinds):
    return [one for one in objects if one["kind"] in kinds]


def pods(objects):
    """Each role's pod spec, and its container."""
    specs = (one["spec"]["template"]["spec"] for one in of_kind(objects, "Deployment", "StatefulSet"))
    return {spec["containers"][0]["name"]: (spec, spec["containers"][0]) for spec in specs}


def flags(container):
    return dict(word.partition("=")[::2] for word in container["args"][1:])


@pytest.mark.parametrize(("values", "version"), [(SMALL, "1.27"), (MESH, "1.37"), (EVERYTHING, "1.37")])
def test_what_it_renders_is_valid_and_fits_together(values, version):
    objects = render(values)
    for one in objects:
        if one["kind"] not in CUSTOM:
            kubernetes_validate.validate(one, version, strict=True)
    workloads = of_kind(objects, "Deployment", "StatefulSet")
    labels = [one["spec"]["template"]["metadata"]["labels"] for one in workloads]
    served = (1, 2, 0, 0) if values is EVERYTHING else (1, 2, 0)
    assert [one["spec"]["selector"] for one in of_kind(objects, "Service")] == [labels[i] for i in served]
    assert all(
        one["spec"]["selector"]["matchLabels"] in labels for one in of_kind(objects, "PodDisruptionBudget")
    )
    assert len(of_kind(objects, "PodDisruptionBudget")) == 3
    assert ("replicas" in workloads[0]["spec"]) != bool(of_kind(objects, "HorizontalPodAutoscaler"))
    for workload, (role, (spec, container)) in zip(workloads, pods(objects).items(), strict=True):
        claims = [claim["metadata"] for claim in workload["spec"].get("volumeClaimTemplates", ())]
        volumes = sorted(volume["name"] for volume in spec["volumes"] + claims)
        assert volumes == sorted(mount["name"] for mount in container["volumeMounts"])
        assert set(flags(container)) <= {name for one in command().commands[role].params for name in one.opts}
        mounted = tuple(mount["mountPath"] + "/" for mount in container["volumeMounts"])
        assert all(
            value.startswith(mounted) for value in flags(container).values() if value.startswith("/etc")
        )
        assert (
            spec["securityContext"]["runAsNonRoot"] and container["securityContext"]["readOnlyRootFilesystem"]
        )
    spec, worker = pods(objects)["worker"]
    pause = int(worker["lifecycle"]["preStop"]["exec"]["command"][1])
    assert spec["terminationGracePeriodSeconds"] > pause + int(flags(worker)["--drain-seconds"])


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"tls": {"plaintext": True}}, "Set image.repository"),
        (IMAGE, "exactly one of tls"),
        (IMAGE | {"tls": {"plaintext": True, "secretName": "links"}}, "exactly one of tls"),
    ],
)
def test_it_says_which_choice_is_missing(values, words):
    done = helm(values)
    assert done.returncode != 0 and words in done.stderr


def test_its_certificate_names_every_host_that_members_dial():
    objects = render(EVERYTHING)
    names = of_kind(objects, "Certificate")[0]["spec"]["dnsNames"]
    retrieval = flags(pods(objects)["retrieval"][1])
    dialled = [address.partition(":")[0] for address in retrieval["--control"].split(",")]
    assert len(dialled) == 3
    for host in (*dialled, retrieval["--advertise"], flags(pods(objects)["control"][1])["--advertise"]):
        assert any(fnmatch(host, name) and host.count(".") == name.count(".") for name in names), host


def test_the_history_is_on_a_volume_unless_postgres_has_it():
    def claims(values):
        [control] = (
            each for each in of_kind(render(values), "StatefulSet") if "control" in each["metadata"]["name"]
        )
        return len(control["spec"].get("volumeClaimTemplates", ()))

    postgres = {"history": {"secretName": "db"}}
    assert [claims(EVERYTHING), claims(EVERYTHING | postgres), claims(SMALL | postgres)] == [1, 0, 1]
    assert "TOOLWAY_HISTORY" in [one["name"] for one in pods(render(SMALL | postgres))["control"][1]["env"]]


def test_it_runs_this_release_and_only_the_control_plane_holds_the_admins_secrets():
    found = pods(render(SMALL))
    assert {container["image"] for _, container in found.values()} == {f"example/toolway:{VERSION}"}
    held = {
        role: set(TOKENS) & {one["name"] for one in container["env"]}
        for role, (_, container) in found.items()
    }
    assert held == {
        "control": set(TOKENS),
        "worker": {"TOOLWAY_CLUSTER_TOKEN"},
        "retrieval": {"TOOLWAY_RETRIEVAL_TOKEN"},
    }


def test_systemd_accepts_the_unit(tmp_path):
    installed = tmp_path / UNIT.name
    installed.write_text(UNIT.read_text().replace("/opt/toolway/bin/toolway", sys.executable))
    done = subprocess.run([program("systemd-analyze"), "verify", installed], capture_output=True, text=True)
    assert done.returncode == 0 and UNIT.name not in done.stderr, done.stderr


def write_secret(folder, addresses):
    """The files of a TLS Secret. The certificate is its own authority."""
    key, now, day = (
        ec.generate_private_key(ec.SECP256R1()),
        datetime.datetime.now(datetime.UTC),
        datetime.timedelta(1),
    )
    name = x509.Name.from_rfc4514_string("CN=links")
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(one)) for one in addresses])
    made = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).add_extension(
        hosts, False
    )
    signed = made.add_extension(x509.BasicConstraints(True, None), True).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    folder.mkdir()
    for file in ("ca.crt", "tls.crt"):
        (folder / file).write_bytes(signed.public_bytes(pem))
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (folder / "tls.key").write_bytes(key.private_bytes(pem, *plain))
    return folder


def start_pod(network, host, container, secret, links):
    fields = {"metadata.name": host.partition(".")[0], "status.podIP": network.addresses[host]}
    env = {}
    for entry in container["env"]:
        if reference := entry["valueFrom"].get("fieldRef"):
            env[entry["name"]] = fields[reference["fieldPath"]]
        elif (reference := entry["valueFrom"]["secretKeyRef"])["key"] in secret or not reference["optional"]:
            env[entry["name"]] = secret[reference["key"]]
    words = [re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], word) for word in container["args"]]
    mounts = {mount["mountPath"]: links for mount in container["volumeMounts"] if mount["name"] == "links"}
    network.start(host, TOOLWAY, words, env, mounts)


def passes_probes(address, container):
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    for probe in (container[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")):
        if get := probe.get("httpGet"):
            if not answers(f"{get['scheme'].lower()}://{address}:{ports[get['port']]}{get['path']}"):
                return False
        else:
            socket.create_connection((address, ports[probe["tcpSocket"]["port"]]), 5).close()
    return True


def start_unit(network, control, token, links):
    settings = (DEPLOY / "systemd/worker.env").read_text().replace("control.example.com", control)
    env = dict(re.findall(r"^(\w+)=(.*)", settings, re.MULTILINE)) | {"TOOLWAY_CLUSTER_TOKEN": token}
    assert set(re.findall(r"^LoadCredential=(.+):", UNIT.read_text(), re.MULTILINE)) == {
        f.name for f in links.iterdir()
    }
    _, *words = shlex.split(re.findall(r"^ExecStart=(.*)", UNIT.read_text(), re.MULTILINE)[0])
    return network.start("outpost", TOOLWAY, words, env, {"%d": links})


def test_its_command_lines_and_the_units_make_a_cluster_with_mutual_tls(tmp_path):
    found = {
        role: container
        for role, (_, container) in pods(render(SMALL | {"worker": {"relay": {"host": "worker-a"}}})).items()
    }
    control, retrieval = (
        f"prod-toolway-{role}-0.prod-toolway-{role}.tools.svc.cluster.local"
        for role in ("control", "retrieval")
    )
    hosts = {control: "control", retrieval: "retrieval", "worker-a": "worker", "worker-b": "worker"}
    secret = {name: secrets.token_hex(32) for name in TOKENS}
    with Scripted(tools=["count"]) as desk, Network(tmp_path, [*hosts, "outpost"]) as network:
        at = network.addresses
        # No certificate names a worker's pod, but for the one that stands for the relay's Service.
        links = write_secret(tmp_path / "links", [at[control], at[retrieval], at["worker-a"]])
        for host, role in hosts.items():
            start_pod(network, host, found[role], secret, links)
        for host, role in hosts.items():
            network.processes[host].expect(lambda host=host, role=role: passes_probes(at[host], found[role]))
        tls = [f"--tls-ca={links}/ca.crt", f"--tls-cert={links}/tls.crt", f"--tls-key={links}/tls.key"]
        admin = [f"--control={at[control]}:8401", *tls]
        made = toolway(
            "worker-tokens", "create", "edge", "--label=site=edge", *admin, cwd=tmp_path, env=secret
        )
        edge = start_unit(network, control, made.stdout.strip(), links)
        edge.expect(lambda: answers(f"http://{at['outpost']}:8400/readyz"))

        config = {
            "backends": [
                {"name": "desk", "urls": [desk.url]},
                {"name": "plant", "urls": [desk.url], "workers": {"site": "edge"}},
                {"name": "mill", "urls": [desk.url], "workers": {"site": "edge"}, "relay": True},
            ],
            "identities": [identity("ann")],
            "policies": [allow("all", subject="identity:ann")],
        }
        (tmp_path / "toolway.yaml").write_text(json.dumps(config))
        done = toolway("apply", "toolway.yaml", "--wait", *admin, cwd=tmp_path, env=secret)
        assert done.returncode == 0, done.stderr

        first, second = (f"http://{at[host]}:8400/mcp" for host in ("worker-a", "worker-b"))
        agent = Agent(first, "the-api-key-of-ann")
        assert [agent.text("desk__count", url) for url in (first, second, first)] == ["1", "2", "3"]
        edge.expect(lambda: agent.text("mill__count") == "1", "a relayed call")
        network.processes[retrieval].expect(
            lambda: "desk__count" in agent.text("search_tools", query="count")
        )

        trust = ssl.create_default_context(cafile=links / "ca.crt")
        token = {"authorization": f"Bearer {secret['TOOLWAY_ADMIN_TOKEN']}"}
        url = f"https://{at[control]}:8403/api/"
        with httpx.Client(base_url=url, headers=token, verify=trust, trust_env=False, timeout=90) as console:
            search = console.post("ExplainSearch", json={"query": "desk count", "asSubject": "identity:ann"})
            assert search.json()["tools"][0]["name"] == "desk__count"
            trial = console.post("TryCall", json={"tool": "plant__count", "subject": "identity:ann"})
            assert trial.json().get("outcome") == "ok", trial.text
        edge.expect(lambda: '"name":"plant__count"' in edge.output(), "the edge worker's audit line")
