"""The chart as rendered, its generated files, and its alerts. The scenarios beside this file install it."""

import json
import re
import runpy
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/headrace"
ALERTS = CHART / "files/alerts.yaml"
STATEFUL = "workload.kind=StatefulSet"
EXTERNAL = "etcd.bundled=false"
DEVICES = "storage.drives={/dev/disk/by-id/nvme-X*}"


def run(*command):
    return subprocess.run(command, check=False, capture_output=True, text=True)


def succeed(*command):
    result = run(*command)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def template(settings, *flags):
    return ["helm", "template", "demo", CHART, *flags, *(f"--set={setting}" for setting in settings)]


def render(*settings, flags=()):
    documents = yaml.safe_load_all(succeed(*template(settings, *flags)))
    return {(one["kind"], one["metadata"]["name"].removeprefix("demo-headrace")): one for one in documents if one}


def node_pod(resources):
    return (resources.get(("DaemonSet", "")) or resources["StatefulSet", ""])["spec"]["template"]["spec"]


def node(*settings):
    return node_pod(render(*settings))["containers"][0]


def test_generated_files_are_current():
    for path, text in runpy.run_path(str(ROOT / "helm/generate.py"))["generated"]().items():
        assert path.read_text() == text, "run helm/generate.py"


def test_the_chart_installs_this_version():
    version = re.search(r'^version = "(.*)"', (ROOT / "Cargo.toml").read_text(), re.MULTILINE)[1]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


@pytest.mark.parametrize("example", sorted((ROOT / "helm/examples").iterdir()), ids=lambda path: path.name)
def test_examples_pass_lint_and_render(example):
    succeed("helm", "lint", "--strict", CHART, "-f", example)
    assert node_pod(render("gateway.enabled=true", flags=["-f", example]))["nodeSelector"]


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ("replica=2", "replica"),
        ("storage.capcity=1Gi", "storage capcity"),
        ("replicas=4", "replicas"),
        ("memory=lots", "memory"),
        ("memory=32Mi", "memory"),
        ("tls.enabled=null", "tls enabled"),
        ("storage.drives={/*}", "drives"),
        ("storage.capacity=1Mi", "storage.capacity"),
        ("hugePages=1Gi memory=1500Mi", "hugePages memory"),
        ("hugePages=2Mi pod.resources.limits.hugepages-2Mi=1Gi", "hugePages pod.resources"),
        ("memory=8Gi pod.resources.limits.memory=8Gi", "memory pod.resources.limits.memory"),
        ("workload.pods=3", "workload.pods workload.kind"),
        (f"{STATEFUL} workload.pods=1 replicas=2", "workload.pods replicas"),
        ("storage.claim.size=1Ti", "storage.claim workload.kind"),
        ("storage.blockClaims.count=1", "storage.blockClaims workload.kind"),
        (f"{STATEFUL} {DEVICES}", "storage.drives workload.kind"),
        (f"{DEVICES} storage.capacity=1Gi", "storage.drives storage.capacity"),
        (f"{STATEFUL} storage.blockClaims.count=1 storage.capacity=1Gi", "storage.blockClaims storage.capacity"),
        (f"{STATEFUL} storage.capacity=1Ti", "storage.capacity storage.claim.size"),
        ("zone.name=a zone.nodeLabel=b", "zone.name zone.nodeLabel"),
        ("tls.enabled=false", "tls.enabled network.trusted"),
        ("tls.enabled=false network.trusted=true tls.existingSecret=a", "tls.enabled tls.existingSecret"),
        ("tls.name=a", "tls.name tls.existingSecret"),
        ("network.policy.enabled=true network.hostNetwork=true", "network.policy.enabled network.hostNetwork"),
        ("network.policy.clients[0].ipBlock.cidr=192.0.2.0/24", "network.policy.clients network.policy.enabled"),
        (f"{DEVICES} security.seccompProfile=a.json", "storage.drives security.seccompProfile"),
        (f"{DEVICES} rdma.enabled=true", "rdma.enabled network.trusted"),
        ("rdma.enabled=true network.trusted=true", "rdma.enabled rdma.resources"),
        ("rdma.gidIndex=0", "rdma.gidIndex rdma.enabled"),
        ("etcd.endpoints={https://a} etcd.existingSecret=a", "etcd.endpoints etcd.bundled"),
        (EXTERNAL, "etcd.bundled etcd.endpoints"),
        ("etcd.userSecret=a", "etcd.userSecret etcd.bundled"),
        (f"{EXTERNAL} etcd.endpoints={{https://a}}", "etcd.endpoints etcd.existingSecret"),
        (f"{EXTERNAL} etcd.endpoints={{http://a}} etcd.existingSecret=a", "etcd.endpoints etcd.existingSecret"),
        (f"{EXTERNAL} etcd.endpoints={{http://a}}", "etcd.endpoints network.trusted"),
        ("monitoring.alerts=true", "monitoring.alerts monitoring.podMonitor"),
    ],
)
def test_bad_values_stop_the_render_and_are_named(settings, keys):
    result = run(*template(settings.split()))
    assert result.returncode != 0
    assert all(key in result.stderr for key in keys.split()), result.stderr


@pytest.mark.parametrize(("size", "mebibytes"), [("10 GiB", 10240), ("1.5Ti", 1572864), ("10G", 9536), ("64mi", 64)])
def test_sizes_are_read_as_people_type_them(size, mebibytes):
    assert f"--capacity={mebibytes}MiB" in node(f"storage.capacity={size}")["args"]


def test_privilege_follows_the_drives():
    unprivileged = {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"], "add": ["IPC_LOCK"]},
        "seccompProfile": {"type": "Unconfined"},
    }
    files = node_pod(render("storage.drives={/mnt/disks/*/cache}"))
    assert files["securityContext"]["runAsNonRoot"]
    assert files["containers"][0]["securityContext"] == unprivileged
    assert {"name": "drives-0", "hostPath": {"path": "/mnt/disks", "type": "Directory"}} in files["volumes"]

    claims = node(STATEFUL, "storage.blockClaims.count=2")
    assert claims["securityContext"] == unprivileged | {"runAsUser": 0, "runAsNonRoot": False}
    assert [device["devicePath"] for device in claims["volumeDevices"]] == ["/dev/headrace-0", "/dev/headrace-1"]

    assert node(DEVICES)["securityContext"]["privileged"]

    confined = node(STATEFUL, "security.lockMemory=false", "security.seccompProfile=io-uring.json")["securityContext"]
    assert confined["capabilities"] == {"drop": ["ALL"]}
    assert confined["seccompProfile"] == {"type": "Localhost", "localhostProfile": "io-uring.json"}


def test_huge_pages_are_not_also_asked_for_as_memory():
    assert node("memory=8Gi")["resources"]["requests"]["memory"] == "8704Mi"
    resources = node("memory=8Gi", "hugePages=1Gi", "pod.resources.requests.cpu=4")["resources"]
    assert resources == {"limits": {"hugepages-1Gi": "8192Mi"}, "requests": {"cpu": 4, "memory": "512Mi"}}


def test_existing_secrets_replace_all_generated_ones():
    owners = ["token", "tls", "etcd", "gateway"]
    resources = render("gateway.enabled=true", *(f"{owner}.existingSecret=my-{owner}" for owner in owners))
    assert "Secret" not in {kind for kind, _ in resources}
    named = re.findall(r'"(?:secretName|secretKeyRef": \{"name)": "(.*?)"', json.dumps(list(resources.values())))
    assert set(named) == {f"my-{owner}" for owner in owners}


def test_only_the_node_holds_its_key():
    resources = render("gateway.enabled=true")
    for pod in resources["Pod", "-test"]["spec"], resources["Deployment", "-gateway"]["spec"]["template"]["spec"]:
        (volume,) = (volume for volume in pod["volumes"] if volume["name"] == "tls")
        assert volume["secret"]["items"] == [{"key": "ca.crt", "path": "ca.crt"}]


def test_the_gateway_can_have_a_token_of_its_own():
    gateway = json.dumps(render("gateway.enabled=true", "gateway.tokenSecret=reader")["Deployment", "-gateway"])
    assert re.findall(r'"secretKeyRef": \{"name": "(.*?)"', gateway) == ["reader"]


def test_the_network_policy_admits_only_nodes_to_etcd():
    rules = render("network.policy.enabled=true")["NetworkPolicy", "-etcd"]["spec"]["ingress"]
    (peers,) = (rule["from"] for rule in rules if {"port": "client"} in rule["ports"])
    assert [peer["podSelector"]["matchLabels"]["app.kubernetes.io/component"] for peer in peers] == ["node"]


def test_a_release_alerts_on_its_own_job():
    resources = render("monitoring.podMonitor=true", "monitoring.alerts=true", "monitoring.dashboard=true")
    job = resources["PodMonitor", ""]["spec"]["podMetricsEndpoints"][0]["relabelings"][0]["replacement"]
    for rule in resources["PrometheusRule", ""]["spec"]["groups"][0]["rules"]:
        assert set(re.findall(r'job="(.*?)"', rule["expr"])) == {job}
    assert json.loads(resources["ConfigMap", "-dashboard"]["data"]["headrace.json"])["panels"]


def test_promtool_accepts_the_alerts_and_they_fire_when_they_should():
    succeed("promtool", "check", "rules", ALERTS)
    succeed("promtool", "test", "rules", Path(__file__).with_name("alert_cases.yaml"))


def test_promtool_accepts_the_dashboards_queries(tmp_path):
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    queries = [re.sub(r"\$__\w+", "5m", target["expr"]) for panel in panels for target in panel.get("targets", [])]
    rules = [{"record": f"panel{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "rules.json").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(queries)} rules found" in succeed("promtool", "check", "rules", tmp_path / "rules.json")


def test_the_manual_explains_every_alert():
    explained = re.findall(r"^\| `(Headrace\w+)`", (ROOT / "docs/operations.md").read_text(), re.MULTILINE)
    assert explained == re.findall(r"alert: (\w+)", ALERTS.read_text())
