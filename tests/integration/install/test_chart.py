"""The Helm chart is checked by a real Kubernetes API server. There is no kubelet, so no pod runs."""

import json
import re
import signal

import pytest
import trustme
import yaml

from hawser import __version__
from hawser.sandbox.layout import Layout
from hawser.sandbox.process import LaunchSpec, Process, child_environment
from hawser.sandbox.toolchain import fetch_programs
from hawser.settings import ShoreSettings
from infra.release.images import INFRA
from tests.integration.harness.containers import run
from tests.integration.harness.world import eventually

pytestmark = pytest.mark.long
CHART = INFRA / "k8s/hawser"
PROGRAMS = ["kubernetes-server=1.34.3", "kubernetes-client=1.34.3", "kubernetes-helm=4.2.0", "etcd=3.4.16"]
REQUIRED_VALUES = {
    "images": {
        name: {"repository": f"registry.example/{name}", "digest": f"sha256:{'0' * 64}"} for name in ("shore", "cdc")
    },
    "mysql": {"host": "mysql"},
}
OPTIONAL_VALUES = {
    "gateway": {"autoscaling": {"enabled": False}, "replicas": 2, "service": {"annotations": {"a": "b"}}},
    "settings": {"sensitive_columns": ["pay", "工资"], "self_approval": True, "delivery_overdue_seconds": 2_592_000},
    "kafka": {"storageClass": "fast"},
    "capture": {"properties": {"column.exclude.list": r"fleet\.crew\.pay"}},
    "tolerations": [{"key": "shore", "operator": "Exists"}],
}


@pytest.fixture(scope="module")
def programs():
    """The folder with Helm, kubectl, etcd and the API server."""
    return fetch_programs("kubernetes", PROGRAMS) / "bin"


@pytest.fixture
def render(programs, tmp_path):
    """A function that renders the chart with the given sets of values, and returns Helm's output."""

    def render(*values, status=0):
        for at, content in enumerate(values):
            (tmp_path / f"{at}.yaml").write_text(yaml.safe_dump(content))
        files = [f"--values={tmp_path}/{at}.yaml" for at in range(len(values))]
        return run(programs / "helm", "template", "hawser", CHART, *files, status=status)

    return render


@pytest.fixture
def apply(programs, tmp_path):
    """A function that applies manifests as a server-side dry run, in a namespace under the `restricted` policy."""
    port, authority = Layout(tmp_path).port, trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    (tmp_path / "tokens.csv").write_text("token,admin,1,system:masters\n")
    store, peer = (f"http://127.0.0.1:{port(name)}" for name in ("etcd", "peer"))
    commands = {
        "etcd": f"--listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peer}",
        "kube-apiserver": f"--etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port('api')}"
        " --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=127.1.0.0/24"
        f" --tls-cert-file={pem} --tls-private-key-file={pem} --token-auth-file={tmp_path}/tokens.csv"
        f" --service-account-key-file={pem} --service-account-signing-key-file={pem} --service-account-issuer=hawser",
    }
    options = [f"--server=https://127.0.0.1:{port('api')}", f"--certificate-authority={tmp_path}/ca.pem"]
    options += ["--token=token", f"--cache-dir={tmp_path}/cache", "--kubeconfig=/dev/null"]

    def kubectl(*arguments, **named):
        return run(programs / "kubectl", *options, *arguments, env=child_environment(), **named)

    try:
        for name, ready in (("etcd", "ready to serve client requests"), ("kube-apiserver", "Serving securely")):
            (tmp_path / name).mkdir()
            Process(tmp_path, name).start(LaunchSpec([programs / name, *commands[name].split()], ready))
        eventually(lambda: kubectl("get", "--raw=/readyz", status=None) == "ok")
        kubectl("create", "namespace", "shore")
        kubectl(
            "label",
            "namespace",
            "shore",
            *(f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")),
        )
        verb = ["apply", "--namespace=shore", "--dry-run=server", "--warnings-as-errors", "--filename=-"]
        yield lambda text, status=0: kubectl(*verb, input=text, status=status)
    finally:
        for name in commands:
            Process(tmp_path, name).stop(signal.SIGKILL)


def objects(rendered):
    """Returns the spec of each rendered object, by its kind and name."""
    return {
        (manifest["kind"], manifest["metadata"]["name"]): manifest["spec"]
        for manifest in yaml.safe_load_all(rendered)
        if manifest
    }


def test_the_api_server_accepts_the_chart_under_the_restricted_policy(render, apply):
    for rendered in (render(REQUIRED_VALUES), render(REQUIRED_VALUES, OPTIONAL_VALUES)):
        assert apply(rendered).count("created (server dry run)") == len(objects(rendered)) > 15
    assert "violate PodSecurity" in apply(rendered.replace("runAsNonRoot: true", "runAsNonRoot: false"), status=1)
    assert "unknown field" in apply(rendered.replace("livenessProbe", "livelinessProbe"), status=1)


def test_each_role_has_three_replicas_and_settings_that_hawser_reads(render, monkeypatch):
    specs = objects(render(REQUIRED_VALUES))
    assert [
        specs["HorizontalPodAutoscaler", f"hawser-{role}"]["minReplicas"] for role in ("gateway", "api", "worker")
    ] == [3] * 3
    specs = objects(render(REQUIRED_VALUES, OPTIONAL_VALUES))
    assert specs["Deployment", "hawser-gateway"]["replicas"] == 2
    assert r"column.exclude.list=fleet\\.crew\\.pay" in str(
        *specs["StatefulSet", "hawser-cdc"]["template"]["metadata"]["annotations"].values()
    )
    (container,) = specs["Deployment", "hawser-worker"]["template"]["spec"]["containers"]
    assert container["image"] == f"registry.example/shore@sha256:{'0' * 64}"
    (temporary,) = set(re.findall(r"SQLITE_TMPDIR=(\S+)", (INFRA / "images/Containerfile").read_text()))
    assert [mount["mountPath"] for mount in container["volumeMounts"] if not mount.get("readOnly")] == [temporary]
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    settings = ShoreSettings(postgres_dsn="postgresql://")
    assert (settings.kafka, settings.mysql_dsn.get_secret_value()) == ("hawser-cdc:9092", "mysql://hawser@mysql:3306")
    assert (settings.sensitive_columns, settings.self_approval) == (("pay", "工资"), True)
    assert (settings.delivery_overdue_seconds, settings.drain_seconds) == (2_592_000, 10)


def test_the_schema_refuses_a_tag_a_misspelt_value_and_a_secret(render):
    assert "digest" in render(REQUIRED_VALUES, {"images": {"shore": {"digest": "latest"}}}, status=1)
    assert "replicaCount" in render(REQUIRED_VALUES, {"worker": {"replicaCount": 3}}, status=1)
    assert "evidence_key" in render(REQUIRED_VALUES, {"settings": {"evidence_key": "x"}}, status=1)
    assert "max.queue.size" in render(REQUIRED_VALUES, {"capture": {"properties": {"max.queue.size": 10**7}}}, status=1)
    schema = json.loads((CHART / "values.schema.json").read_text())
    left_out = ShoreSettings.model_fields.keys() ^ set(schema["properties"]["settings"]["propertyNames"]["enum"])
    secret = {"mysql_password", "postgres_dsn", "postgres_owner_dsn", "evidence_key", "webhook_url"}
    wiring = {"kafka", "capture_url", "listen_host", "gateway_port", "api_port", "health_port"}
    assert left_out == {*secret, *wiring, "tls_cert_file", "tls_key_file"}
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__
