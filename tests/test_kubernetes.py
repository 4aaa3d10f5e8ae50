"""The Kubernetes manifests, as far as they can be checked with no cluster."""

import re
import subprocess

import kubernetes_validate
import pytest
import yaml

from harness.deployments import ROOT, assert_accepted
from kvmesh_cli.options import GRACE_SECONDS
from kvmesh_cli.provision import programs


@pytest.fixture(scope="module")
def manifests():
    kubectl = programs.install("kubectl", "kubernetes-client")
    return list(yaml.safe_load_all(subprocess.check_output([kubectl, "kustomize", ROOT / "deploy/kubernetes"])))


@pytest.fixture(scope="module")
def pods(manifests):
    found = {each["metadata"]["name"]: each["spec"]["template"] for each in manifests if "template" in spec(each)}
    assert set(found) == {"redis", "indexer", "router", "worker"}
    return found


def spec(manifest):
    return manifest.get("spec", {})


def container(pod):
    [only] = pod["spec"]["containers"]
    return only


@pytest.mark.parametrize("version", ["1.28", "1.37"])
def test_the_manifests_fit_the_strict_schemas(manifests, version):
    for manifest in manifests:
        kubernetes_validate.validate(manifest, version, strict=True)


def test_pods_use_only_options_that_exist(manifests, pods):
    settings = {each["metadata"]["name"]: each["data"] for each in manifests if each["kind"] == "ConfigMap"}
    for name in ("indexer", "router", "worker"):
        ours = container(pods[name])
        shared = [key for source in ours.get("envFrom", []) for key in settings[source["configMapRef"]["name"]]]
        variables = [*shared, *(variable["name"] for variable in ours["env"])]
        assert "KVMESH_TOKEN" in variables
        assert_accepted(ours["args"], variables)


def test_pods_are_not_root_and_get_no_injected_variables(pods):
    for pod in pods.values():
        assert pod["spec"]["securityContext"]["runAsNonRoot"] is True
        assert pod["spec"]["enableServiceLinks"] is False
        assert container(pod)["securityContext"]["allowPrivilegeEscalation"] is False


def test_redis_keeps_history_on_a_volume_and_evicts_nothing(manifests, pods):
    redis = container(pods["redis"])
    words = " ".join(redis["command"])
    assert "--dir /data --appendonly yes" in words
    assert "maxmemory" not in words
    [claim] = next(spec(each)["volumeClaimTemplates"] for each in manifests if spec(each).get("serviceName") == "redis")
    assert {"name": claim["metadata"]["name"], "mountPath": "/data"} in redis["volumeMounts"]


def test_each_service_leads_to_a_port_of_its_pods_and_stays_inside_the_cluster(manifests, pods):
    services = {each["metadata"]["name"]: each["spec"] for each in manifests if each["kind"] == "Service"}
    for name, pod in pods.items():
        assert services[name]["selector"].items() <= pod["metadata"]["labels"].items()
        assert "type" not in services[name]
        ours = container(pod)
        words = " ".join(ours.get("args") or ours["command"])
        for port in services[name]["ports"]:
            assert re.search(rf"(--port[= ]|--grpc-port=|--advertise=\S+:){port['port']}\b", words)
        for host, port in re.findall(r"([a-z]+):(\d+)", words):
            assert services[host]["ports"][0]["port"] == int(port)


def test_a_pod_that_loads_drains_or_waits_for_others_is_unready_but_not_restarted(pods):
    for name in ("indexer", "router", "worker"):
        ours = container(pods[name])
        ports = {port["name"]: port["containerPort"] for port in ours["ports"]}
        assert ours["readinessProbe"]["grpc"]["port"] == ports["grpc"]
        assert ours["livenessProbe"]["tcpSocket"]["port"] in ports.values()
    startup = container(pods["worker"])["startupProbe"]
    assert startup["periodSeconds"] * startup["failureThreshold"] >= 1800


def test_a_worker_pod_has_time_to_drain_and_stages_in_memory(pods):
    pod = pods["worker"]
    assert pod["spec"]["terminationGracePeriodSeconds"] > GRACE_SECONDS
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    mounts = {mount["mountPath"]: mount["name"] for mount in container(pod)["volumeMounts"]}
    assert volumes[mounts["/dev/shm"]]["emptyDir"]["medium"] == "Memory"


def test_the_manual_creates_every_secret_that_the_pods_need(pods):
    manual = (ROOT / "docs/deploy.md").read_text()
    references = [
        variable["valueFrom"].get("secretKeyRef") for pod in pods.values() for variable in container(pod)["env"]
    ]
    for reference in filter(None, references):
        assert f"create secret generic {reference['name']} " in manual
        assert f"--from-literal={reference['key']}=" in manual
