"""kvmesh's commands, Redis and a bare llama-server as child processes of a test."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import grpc
import httpx
import psutil

from kvmesh.v1.worker_pb2_grpc import WorkerStub

KVMESH = [sys.executable, "-m", "kvmesh_cli"]
_handed_out = set()


def free_port():
    """Below the range from which the system picks ports, so that nothing else takes it before we do."""
    while True:
        # Test processes that run side by side keep to their own.
        process = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 8
        port = 20_000 + int.from_bytes(os.urandom(2)) % 1_500 * 8 + process
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            if port not in _handed_out:
                _handed_out.add(port)
                return port


def eventually(check, seconds=60):
    """The first true value of `check`. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(httpx.TransportError):
            if value := check():
                return value
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def flags(**options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value is not None]


def wrapper(folder, *lines):
    """A shell script that stands in for llama-server."""
    script = folder / "engine"
    script.write_text("\n".join(["#!/bin/sh", *lines, ""]))
    script.chmod(0o755)
    return script


class Process:
    def __init__(self, command, log, env=None):
        self.command, self.log = [str(word) for word in command], log
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("KVMESH_")} | (env or {})
        self.popen = None

    def start(self):
        with self.log.open("ab") as log:
            self.popen = subprocess.Popen(self.command, stdout=log, stderr=log, env=self.env)
        return self

    def wait_for(self, check):
        def done():
            assert self.popen.poll() is None, self.log.read_text()
            return check()

        eventually(done, 120)
        return self

    def stop(self, how=signal.SIGTERM):
        self.popen.send_signal(how)
        try:
            return self.popen.wait(120)
        finally:
            self.popen.kill()

    def records(self):
        return [json.loads(line) for line in self.log.read_text().splitlines() if line.startswith('{"')]


class Server(Process):
    """Anything with OpenAI's routes."""

    def __init__(self, command, log, port, env=None):
        super().__init__(command, log, env)
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=180, limits=httpx.Limits(max_keepalive_connections=0))

    def ready(self):
        return self.wait_for(lambda: self.http.get("/health").status_code == 200)

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def chat(self, messages, **fields):
        return self.post("/v1/chat/completions", messages=messages, **{"max_tokens": 4, "temperature": 0, **fields})

    def stream(self, messages, **fields):
        body = {"messages": messages, "stream": True, "temperature": 0, **fields}
        return self.http.stream("POST", "/v1/chat/completions", json=body)


def send_and_hold(server, **body):
    """Sends a chat request and reads nothing; closing the socket is the client's disconnect."""
    data = json.dumps(body).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    connection.sendall(head.encode() + data)
    return connection


class Kvmesh(Server):
    """`kvmesh up` or `kvmesh router`."""

    token = ""

    def workers(self):
        return self.http.get("/admin/workers").json()["workers"]

    def ready_workers(self):
        return [worker for worker in self.workers() if worker["state"] == "ready"]

    def busy_slots(self):
        return sum(worker["busy_slots"] for worker in self.workers())

    def call(self, worker, method, request):
        with grpc.insecure_channel(worker["address"]) as channel:
            reply = getattr(WorkerStub(channel), method)(request, metadata=[("authorization", f"Bearer {self.token}")])
            return list(reply) if isinstance(reply, grpc.Call) else reply


class Up(Kvmesh):
    def __init__(self, folder, *engine_flags, env=None, **options):
        port, self.grpc_port, self.data_dir = free_port(), free_port(), folder / "data"
        options = flags(port=port, grpc_port=self.grpc_port, data_dir=self.data_dir, **options)
        super().__init__([*KVMESH, "up", *options, "--", *engine_flags], folder / "up.log", port, env)

    @property
    def token(self):
        return (self.data_dir / "token").read_text().strip()

    def restart(self):
        assert self.stop() == 0
        return self.start().ready()

    def chunk_files(self):
        return sorted(self.data_dir.glob("workers/*/chunks-v1/*.chunk"))

    def stored_bytes(self):
        return sum(file.stat().st_size for file in self.chunk_files())


class Redis(Process):
    def __init__(self, program, folder, *options):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        command = [program, "--bind", "127.0.0.1", "--port", self.port, "--dir", folder, "--save", "", *options]
        super().__init__(command, folder / f"redis-{self.port}.log")

    def ready(self):
        def listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        return self.wait_for(listening)


class BareEngine(Server):
    """llama-server without kvmesh, for cold runs and for tokens."""

    def __init__(self, program, model, folder, *engine_flags):
        port = free_port()
        sizes = ("-np", 1, "-c", 16384, "-t", 1, "--cache-ram", 0)
        command = [program, "-m", model, "--port", port, "--slot-save-path", folder, *sizes, *engine_flags]
        super().__init__(command, folder / f"bare-{port}.log", port)

    def tokens(self, messages, **fields):
        prompt = self.post("/apply-template", messages=messages, **fields)["prompt"]
        return self.post("/tokenize", content=prompt, add_special=True)["tokens"]

    def cold(self, messages, **fields):
        return self.chat(messages, cache_prompt=False, **fields)
