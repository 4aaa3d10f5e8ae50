"""The compose files, as far as they can be checked with no container engine."""

import json
import os
import re
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from graphlib import TopologicalSorter
from pathlib import Path

import httpx
import pytest
import redis

from harness.deployments import COMMANDS, ROOT, assert_accepted
from harness.processes import free_port
from kvmesh_cli.options import GRACE_SECONDS
from kvmesh_cli.provision import models, programs
from tiny_models import tiny_model

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
MAIN, GPU, FLEET = "deploy/compose.yaml", "deploy/compose.gpu.yaml", "deploy/compose.fleet.yaml"
WORKER, WORKER_GPU = "deploy/compose.worker.yaml", "deploy/compose.worker.gpu.yaml"
COMBINATIONS = [
    ("compose.yaml",),
    (MAIN,),
    (MAIN, GPU),
    (MAIN, FLEET),
    (MAIN, GPU, FLEET),
    (WORKER,),
    (WORKER, WORKER_GPU),
]
ROUTER_PORTS = {("router", "127.0.0.1", port, port) for port in (8081, 8082)}
# Addresses reserved for documentation. These settings are only resolved, never run.
JOINING = {"KVMESH_FLEET_HOST": "192.0.2.2", "KVMESH_INDEXER": "192.0.2.1:50051", "KVMESH_TOKEN": "given"}


@pytest.fixture(scope="module")
def compose():
    program = programs.install("docker-compose", "docker-compose")

    def resolve(*files, **variables):
        # Neither the developer's variables nor their .env file may count.
        command = [program, "--env-file", os.devnull, *(f"--file={file}" for file in files), "config", "--format=json"]
        done = subprocess.run(command, cwd=ROOT, env={"HOME": str(Path.home()), **variables}, capture_output=True)
        if done.returncode or done.stderr:
            raise ValueError(done.stderr.decode())
        return json.loads(done.stdout)

    return resolve


@pytest.fixture(scope="module", params=COMBINATIONS, ids="+".join)
def services(request, compose):
    return compose(*request.param, **JOINING)["services"]


def workers(services):
    found = [service for service in services.values() if service["command"][0] == "worker"]
    assert found
    return found


def published(services):
    return {
        (name, port["host_ip"], int(port["published"]), port["target"])
        for name, service in services.items()
        for port in service.get("ports", [])
    }


def seconds(duration):
    return sum(int(count) * {"h": 3600, "m": 60, "s": 1}[unit] for count, unit in re.findall(r"(\d+)([hms])", duration))


def test_every_compose_file_is_checked_here():
    files = {str(path.relative_to(ROOT)) for path in (*ROOT.glob("compose*"), *ROOT.glob("deploy/compose*"))}
    assert files == {file for combination in COMBINATIONS for file in combination}


def test_the_root_file_and_the_deploy_file_are_one_project(compose):
    root, main = compose("compose.yaml"), compose(MAIN)
    assert all(root[part] == main[part] for part in ("name", "services", "volumes"))


def test_only_the_router_is_published_and_only_on_loopback(compose):
    services = compose("compose.yaml")["services"]
    assert set(services) == {"secrets", "redis", "indexer", "router", "worker-1", "worker-2"}
    assert published(services) == ROUTER_PORTS


def test_the_shell_gives_the_router_its_keys_and_no_other_service(compose):
    keys = {"KVMESH_API_KEY": "one two", "KVMESH_ADMIN_KEY": "three"}
    services = compose("compose.yaml", **keys)["services"]
    assert keys.items() <= services.pop("router")["environment"].items()
    assert not any(keys.keys() & service.get("environment", {}).keys() for service in services.values())


def test_no_service_runs_as_root_or_without_an_init(services):
    [user] = re.findall(r"^USER (\S+)$", DOCKERFILE, re.MULTILINE)
    assert int(user.partition(":")[0]) > 0
    for service in services.values():
        assert (service["user"], service["init"], service["cap_drop"]) == (user, True, ["ALL"])


def test_the_image_is_built_once_and_its_user_owns_every_volume_that_it_writes(services):
    ours = [service for service in services.values() if service["image"].startswith("kvmesh")]
    [build] = [service["build"] for service in ours if "build" in service]
    assert Path(build["context"], build["dockerfile"]).samefile(ROOT / "deploy/Dockerfile")
    assert {service["pull_policy"] for service in ours} <= {"build", "never"}
    [owned] = re.findall(r"install -d -o 999 -g 999 -m 700 (.*)", DOCKERFILE)
    written = {mount["target"] for service in ours for mount in service["volumes"] if not mount.get("read_only")}
    assert written <= set(owned.split())


def test_services_use_only_options_that_exist(services):
    for service in services.values():
        if service["image"].startswith("kvmesh"):
            assert_accepted(service["command"], service.get("environment", {}))


def test_every_lasting_service_is_checked_and_restarted(services):
    for name in services.keys() - {"secrets"}:
        assert services[name]["healthcheck"]["test"]
        assert services[name]["restart"] == "unless-stopped"


def test_workers_have_time_to_download_and_to_drain_and_room_to_stage(services):
    for worker in workers(services):
        assert seconds(worker["healthcheck"]["start_period"]) >= 1800
        assert seconds(worker["stop_grace_period"]) > GRACE_SECONDS
        assert int(worker["shm_size"]) >= 1 << 34


def test_workers_share_the_machine_and_the_downloads_but_not_their_stores(services):
    found = workers(services)
    mounts = [{mount["target"]: mount["source"] for mount in worker["volumes"]} for worker in found]
    assert len({each["/data"] for each in mounts}) == len(found)
    assert len({each["/cache"] for each in mounts}) == 1
    for worker in found:
        assert COMMANDS["worker"].make_context("worker", worker["command"][1:]).params["workers"] == len(found)


@pytest.mark.parametrize("file", ["compose.yaml", WORKER])
def test_the_shell_chooses_the_model_and_its_settings(compose, tmp_path, file):
    settings = {
        "KVMESH_MODEL": "/models/mine.gguf",
        "KVMESH_ALIAS": "mine",
        "KVMESH_SLOTS": "3",
        "KVMESH_CTX": "4096",
        "KVMESH_CACHE_SIZE": "5GB",
        "KVMESH_ENGINE_FLAGS": "-ctk q8_0 -fa on",
        "HF_TOKEN": "hf_example",
    }
    for worker in workers(compose(file, **JOINING, **settings, KVMESH_MODELS_DIR=str(tmp_path))["services"]):
        assert settings.items() <= worker["environment"].items()
        [mount] = [mount for mount in worker["volumes"] if mount["target"] == "/models"]
        assert (mount["type"], mount["source"], mount["read_only"]) == ("bind", str(tmp_path), True)


@pytest.mark.parametrize("files", [(MAIN, GPU), (WORKER, WORKER_GPU)])
def test_the_gpu_override_gives_every_worker_the_gpus(compose, files):
    for worker in workers(compose(*files, **JOINING)["services"]):
        [device] = worker["deploy"]["resources"]["reservations"]["devices"]
        assert (device["driver"], device["capabilities"]) == ("nvidia", ["gpu"])


@pytest.mark.parametrize("files", [(MAIN, FLEET), (WORKER,)])
def test_other_machines_reach_the_indexer_and_each_advertised_address_and_nothing_else(compose, files):
    services, host = compose(*files, **JOINING)["services"], JOINING["KVMESH_FLEET_HOST"]
    expected = {("indexer", host, 50051, 50051), *ROUTER_PORTS} if FLEET in files else set()
    for name, service in services.items():
        for address, port in re.findall(r"--advertise=(\S+):(\d+)", " ".join(service["command"])):
            assert address == host
            expected.add((name, host, int(port), int(port)))
    assert published(services) == expected


@pytest.mark.parametrize(
    ("files", "missing"), [((MAIN, FLEET), "KVMESH_FLEET_HOST"), *(((WORKER,), name) for name in JOINING)]
)
def test_joining_without_a_setting_names_it(compose, files, missing):
    with pytest.raises(ValueError, match=missing):
        compose(*files, **JOINING | {missing: ""})


class Machine:
    """Runs a compose project's services as local processes, with folders for volumes and free ports on loopback."""

    def __init__(self, services, folder, stack):
        self.services, self.folder, self.stack = services, folder, stack
        self.ports = defaultdict(free_port)
        self.processes = {}
        folder.mkdir()

    def volume(self, name):
        (path := self.folder / name).mkdir(exist_ok=True)
        return path

    def localize(self, service, text):
        # A service sees only what it mounts, so a missing mount fails here too.
        mounts = {
            mount["target"]: mount["source"] if mount["type"] == "bind" else self.volume(mount["source"])
            for mount in service["volumes"]
        }
        text = re.sub(r"\b(6379|808[12]|5005[123])\b", lambda port: str(self.ports[int(port[0])]), text)
        text = re.sub(rf"\b({'|'.join(self.services)})(?=:\d)|0\.0\.0\.0", "127.0.0.1", text)
        text = re.sub(r"(?<![\w/])/(data|models|secrets/\w+)\b", lambda path: str(mounts[path[0]]), text)
        return text.replace("$$", "$")

    def spawn(self, service, words, **streams):
        # The cache volume is the user's own cache, which spares a download.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("KVMESH_")}
        environment |= {name: self.localize(service, value) for name, value in service.get("environment", {}).items()}
        folders = Path(sys.executable).parent, programs.redis_server(None).parent, os.environ["PATH"]
        environment["PATH"] = os.pathsep.join(map(str, folders))
        words = [self.localize(service, word) for word in words]
        return subprocess.Popen(words, env=environment, cwd=self.folder, stderr=subprocess.STDOUT, **streams)

    def start(self, name):
        service = self.services[name]
        entrypoint = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)[1])
        words = [*(entrypoint if service["image"].startswith("kvmesh") else []), *service["command"]]
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes[name] = self.spawn(service, words, stdout=log)
        self.stack.callback(self.stop, name)

    def stop(self, name):
        process = self.processes[name]
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        process.kill()
        process.wait()
        print(f"--- {name}\n{(self.folder / f'{name}.log').read_text()}")

    def healthy(self, name):
        kind, *words = self.services[name]["healthcheck"]["test"]
        words = ["sh", "-c", *words] if kind == "CMD-SHELL" else words
        return self.spawn(self.services[name], words, stdout=subprocess.DEVNULL).wait() == 0

    def wait(self, name, condition):
        if condition == "service_completed_successfully":
            assert self.processes[name].wait() == 0
        while condition == "service_healthy" and not self.healthy(name):
            assert not [each for each, process in self.processes.items() if process.poll()]
            time.sleep(0.5)

    def up(self):
        needs = {name: service.get("depends_on", {}) for name, service in self.services.items()}
        for name in TopologicalSorter(needs).static_order():
            for other, need in needs[name].items():
                self.wait(other, need["condition"])
            self.start(name)
        for name in self.services.keys() - {"secrets"}:
            self.wait(name, "service_healthy")
        return self

    def router(self):
        port, _ = self.services["router"]["ports"]
        url = f"http://127.0.0.1:{self.ports[port['target']]}"
        return self.stack.enter_context(httpx.Client(base_url=url, timeout=120, trust_env=False))


def chat(router):
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "temperature": 0}
    return router.post("/v1/chat/completions", json=body).raise_for_status().json()


def states(router):
    return {worker["id"]: worker["state"] for worker in router.get("/admin/workers").json()["workers"]}


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.mark.slow
def test_with_nothing_set_the_services_answer_from_the_demonstration_model(compose, tmp_path, stack):
    machine = Machine(compose("compose.yaml")["services"], tmp_path / "machine", stack).up()
    router = machine.router()
    assert list(states(router).values()) == ["ready", "ready"]
    answer = chat(router)
    assert answer["model"] == models.DEMO_MODEL.partition("/")[2]
    assert answer["choices"][0]["message"]["content"]
    with (
        redis.Redis("127.0.0.1", machine.ports[6379], retry=None) as stranger,
        pytest.raises(redis.AuthenticationError),
    ):
        stranger.ping()
    assert any(machine.volume("redis").rglob("*.aof"))


@pytest.mark.slow
def test_a_further_machine_joins_with_the_given_token_and_serves(compose, tmp_path, stack):
    model = tiny_model()
    settings = {
        "KVMESH_FLEET_HOST": "127.0.0.1",
        "KVMESH_TOKEN": "given",
        "KVMESH_MODELS_DIR": str(model.parent),
        "KVMESH_MODEL": f"/models/{model.name}",
        "KVMESH_SLOTS": "1",
        "KVMESH_CTX": "1024",
        "KVMESH_ENGINE_FLAGS": "--threads 1",
    }
    first = Machine(compose(MAIN, FLEET, **settings)["services"], tmp_path / "first", stack).up()
    router = first.router()
    own = states(router)

    further = Machine(compose(WORKER, **settings, KVMESH_INDEXER="127.0.0.1:50051")["services"], tmp_path / "w", stack)
    further.ports[50051] = first.ports[50051]
    further.up()
    while list(states(router).values()) != ["ready"] * 3:
        time.sleep(0.1)
    for worker in own:
        router.post(f"/admin/workers/{worker}/drain").raise_for_status()
    assert chat(router)["usage"]["completion_tokens"] > 0
