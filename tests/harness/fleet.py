"""A fleet of separately started services, as on several machines."""

import socket
import threading
import time
from contextlib import suppress

from harness.processes import KVMESH, Kvmesh, Process, flags, free_port

TOKEN = "the fleet's secret"


class Fleet:
    def __init__(self, start, folder, redis, worker_options, **shared_options):
        self._start, self.folder, self._worker_options = start, folder, worker_options
        self._shared = shared_options
        self.redis, self.workers = redis, []
        self.indexer = self.add_indexer()

    def _command(self, name, **options):
        return [*KVMESH, name, *flags(token=TOKEN, **options)]

    def add_indexer(self):
        port, tls = free_port(), {name: value for name, value in self._shared.items() if name != "tls_ca"}
        process = Process(
            self._command("indexer", port=port, redis=self.redis.url, **tls), self.folder / f"indexer-{port}.log"
        )
        process.address = f"127.0.0.1:{port}"
        return self._start(process)

    def add_worker(self, *engine_flags, env=None, **options):
        port, folder = options.pop("port", None) or free_port(), self.folder / f"worker-{len(self.workers)}"
        defaults = {"indexer": self.indexer.address, "advertise": f"127.0.0.1:{port}", "port": port, "data_dir": folder}
        command = self._command("worker", **self._worker_options | self._shared | defaults | {"grace": 20} | options)
        process = Process([*command, "--", *engine_flags], folder.with_suffix(".log"), env)
        process.folder = folder
        self.workers.append(self._start(process))
        return process

    def add_router(self, indexer=None, **options):
        """Not waited for."""
        port, address = free_port(), (indexer or self.indexer).address
        options = {"port": port, "grpc_port": free_port(), "indexer": address, "workers": len(self.workers), **options}
        router = Kvmesh(self._command("router", **options, **self._shared), self.folder / f"router-{port}.log", port)
        router.token = TOKEN
        return self._start(router)

    def served(self):
        return [record for worker in self.workers for record in worker.records() if record["event"] == "served"]


def worker_id(worker):
    return (worker.folder / "id").read_text().strip()


class SlowLink:
    """Forwards a loopback port, and lets replies through at a limited rate."""

    def __init__(self, target, bytes_a_second):
        self.port = free_port()
        self._listener = socket.create_server(("127.0.0.1", self.port))
        threading.Thread(target=self._accept, args=(target, bytes_a_second), daemon=True).start()

    def _accept(self, target, rate):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                try:
                    far = socket.create_connection(("127.0.0.1", target))
                except ConnectionRefusedError:
                    near.close()
                    continue
                for ends in ((near, far, float("inf")), (far, near, rate)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    @staticmethod
    def _pump(source, sink, rate):
        with suppress(OSError), sink:
            while data := source.recv(4096):
                time.sleep(len(data) / rate)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.close()
