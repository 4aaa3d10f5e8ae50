"""The faults. Each is over, and its victim restarted, when its function returns."""

import math
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import redis

from faults.site import SHARED_MEMORY
from harness.conversations import system, user
from harness.fleet import worker_id
from harness.processes import send_and_hold


class Faults:
    def __init__(self, site, traffic, chance, *, long_freezes):
        self._site, self._traffic, self._chance, self._long_freezes = site, traffic, chance, long_freezes
        methods = (getattr(self, name) for name in dir(self) if not name.startswith("_"))
        self.kinds = [each for each in methods if site.own_mounts or not each.__name__.startswith("fill")]

    def _worker(self):
        return self._chance.choice(self._site.workers)

    @contextmanager
    def _down(self, *victims):
        self._traffic.down_until.update(dict.fromkeys(victims, math.inf))
        yield
        self._site.until_whole()
        self._traffic.down_until.update(dict.fromkeys(victims, time.monotonic()))

    def _kill(self, process, *excuses):
        with self._down(process, *excuses):
            process.stop(signal.SIGKILL)
            time.sleep(self._chance.random() / 2)
            process.start()

    def _kill_engine(self, pid):
        with self._down("engine"):
            os.kill(pid, signal.SIGKILL)
            time.sleep(0.1)

    def _freeze(self, pid, *excuses):
        """A long one outlasts every lease and keepalive."""
        long = self._long_freezes and self._chance.random() < 0.05
        with self._down(*(excuses if long else ())):
            os.kill(pid, signal.SIGSTOP)
            time.sleep(20 if long else self._chance.random())
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)

    def _until_new(self, folder, pattern):
        before, deadline = set(folder.glob(pattern)), time.monotonic() + 2
        while time.monotonic() < deadline:
            if set(folder.glob(pattern)) - before:
                self._traffic.counts["faults that met a file being written"] += 1
                return
            time.sleep(0.0005)

    def kill_engine(self):
        self._kill_engine(self._site.view(self._worker())["engine_pid"])

    def kill_engine_in_a_save(self):
        worker = self._worker()
        pid = self._site.view(worker)["engine_pid"]
        self._until_new(self._site.slot_folder(worker), "*.slot")
        self._kill_engine(pid)

    def kill_worker(self):
        self._kill(self._worker(), "engine")

    def kill_worker_while_it_stores(self):
        worker = self._worker()
        self._until_new(worker.folder / "chunks-v1", "*.part")
        self._kill(worker, "engine")

    def kill_worker_in_a_transfer(self):
        giver, heir = self._chance.sample(self._site.workers, 2)
        order, http = f"/admin/workers/{worker_id(giver)}", self._site.routers[0].http
        victim = self._chance.choice([giver, heir])
        with ThreadPoolExecutor() as pool, self._down("engine"):
            pool.submit(http.post, f"{order}/drain")
            self._until_new(heir.folder / "chunks-v1", "*.part")
            victim.stop(signal.SIGKILL)
            victim.start()
            pool.shutdown()
            http.post(f"{order}/resume")

    def kill_router(self):
        self._kill(self._chance.choice(self._site.routers))

    def kill_indexer(self):
        self._kill(self._site.fleet.indexer)

    def kill_redis(self):
        self._kill(self._site.redis)
        self._site.redis.ready()

    def freeze_engine(self):
        self._freeze(self._site.view(self._worker())["engine_pid"], "engine")

    def freeze_worker(self):
        self._freeze(self._worker().popen.pid, "engine")

    def freeze_router(self):
        router = self._chance.choice(self._site.routers)
        self._freeze(router.popen.pid, router)

    def freeze_indexer(self):
        self._freeze(self._site.fleet.indexer.popen.pid)

    def freeze_redis(self):
        self._freeze(self._site.redis.popen.pid)

    def delete_index_keys(self):
        with redis.Redis.from_url(self._site.redis.url) as client, suppress(redis.BusyLoadingError):
            for key in client.scan_iter("kvmesh:index:*"):
                if self._chance.random() < 0.7:
                    client.delete(key)

    def _spoil(self, change):
        """Of the files that were used last, which are the ones that will be read."""
        with suppress(OSError, ValueError):
            files = sorted(self._worker().folder.glob("chunks-v1/*.chunk"), key=os.path.getmtime)
            change(*self._chance.sample(files[-12:], 2))

    def truncate_chunk(self):
        self._spoil(lambda file, _: os.truncate(file, self._chance.randrange(file.stat().st_size)))

    def corrupt_chunk(self):
        def corrupt(file, _):
            with file.open("r+b") as opened:
                opened.seek(self._chance.choice([self._chance.randrange(80), file.stat().st_size // 3]))
                opened.write(self._chance.randbytes(self._chance.choice([1, 20_000])))

        self._spoil(corrupt)

    def swap_chunks(self):
        def swap(one, other):
            aside = one.rename(one.with_suffix(".aside"))
            try:
                other.rename(one)
            finally:
                aside.rename(other)

        self._spoil(swap)

    def delete_chunk(self):
        self._spoil(lambda file, _: file.unlink())

    def _fill(self, folder):
        with (ballast := folder / "ballast").open("wb", buffering=0) as file:
            for _ in range(15):
                with suppress(OSError):
                    while file.write(bytes(1 << 16)):
                        pass
                time.sleep(0.1)
        ballast.unlink()

    def fill_disk(self):
        self._fill(self._worker().folder)

    def fill_staging(self):
        self._fill(SHARED_MEMORY)

    def _hold(self, **fields):
        messages = [system(self._chance.randrange(3), 250), user(self._chance.random(), 200)]
        return send_and_hold(self._chance.choice(self._site.routers), messages=messages, ignore_eos=True, **fields)

    def drop_client(self):
        with self._hold(stream=self._chance.random() < 0.7, max_tokens=2000):
            time.sleep(self._chance.random() / 4)

    def stall_client(self):
        """One stops reading, and one stops sending."""
        address = "127.0.0.1", httpx.URL(self._site.routers[0].url).port
        with self._hold(stream=True, max_tokens=300), socket.create_connection(address) as sender:
            sender.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 900\r\n\r\n{")
            time.sleep(1)
