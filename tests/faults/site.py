"""The fleet that the faults hit: Redis, an indexer, two workers and two routers."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from harness.fleet import Fleet, worker_id
from harness.processes import BareEngine, Redis, alive, eventually

SHARED_MEMORY = Path("/dev/shm")
_MARK = "FAULT_RUN"


class Site:
    def __init__(self, folder, engine, redis_program, model, *, own_mounts):
        """With `own_mounts` this process has a mount namespace, and so can make disks that are small enough to fill."""
        self.processes, self.own_mounts = [], own_mounts
        os.environ[_MARK] = self._mark = str(folder)
        for path in (SHARED_MEMORY, folder / "worker-0", folder / "worker-1") if own_mounts else ():
            path.mkdir(exist_ok=True)
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=96m,mode=700", "none", path], check=True)
        self.bare = self._start(BareEngine(engine, model, folder))
        self.redis = self._start(Redis(redis_program, folder, "--appendonly", "yes")).ready()
        sizes = {"slots": 2, "ctx": 4096, "threads": 1, "cache_size": "40MB", "staging_size": "12MB"}
        self.fleet = Fleet(self._start, folder, self.redis, {"model": model, "llama_server": engine, **sizes})
        self.workers = [self.fleet.add_worker() for _ in range(2)]
        self.routers = [self.fleet.add_router() for _ in range(2)]
        self.bare.ready()
        self.until_whole()

    def _start(self, process):
        self.processes.append(process.start())
        return process

    def view(self, worker):
        return next(each for each in self.routers[0].workers() if each["id"] == worker_id(worker))

    def until_whole(self):
        """Until every router sees both workers serving, with the processes that run now."""

        def whole(router):
            ready = router.ready_workers()
            running = [each for each in ready if _runs(each["engine_pid"])]
            return {each["pid"] for each in running} == {worker.popen.pid for worker in self.workers}

        for router in self.routers:
            router.wait_for(lambda router=router: whole(router))

    def slot_folder(self, worker):
        words = psutil.Process(self.view(worker)["engine_pid"]).cmdline()
        return Path(words[words.index("--slot-save-path") + 1])

    def leaks_while_idle(self):
        def idle():
            return not any(each["busy_slots"] or each["queued"] for each in self.routers[0].workers())

        def leftovers():
            patterns = "**/*.part", "staging/*"
            return [file for each in self.workers for pattern in patterns for file in each.folder.glob(pattern)]

        for leak, gone in (("a slot stays busy", idle), ("files are left", lambda: not leftovers())):
            try:
                eventually(gone, 30)
            except AssertionError:
                yield f"{leak}: {self.routers[0].workers()} {leftovers()}"
        engines = [process for process in self._marked() if "--slot-save-path" in process.info["cmdline"]]
        if len(engines) != len(self.workers) + 1:
            yield f"engines: {engines}"

    def _marked(self):
        found = psutil.process_iter(["environ", "cmdline"])
        marked = (each for each in found if (each.info["environ"] or {}).get(_MARK) == self._mark)
        return [process for process in marked if alive(process) and process.pid != os.getpid()]

    def stop(self):
        """Returns what is left afterwards."""
        for process in reversed(self.processes):
            process.stop()
        with suppress(AssertionError):
            eventually(lambda: not self._marked(), 10)
        left = [*self._marked(), *(SHARED_MEMORY.glob("kvmesh*") if self.own_mounts else ())]
        logs = [process.log for process in self.processes if "Traceback" in process.log.read_text(errors="replace")]
        return [*(f"left behind: {each}" for each in left), *(f"a traceback in {log}" for log in logs)]


def _runs(pid):
    with suppress(psutil.NoSuchProcess):
        return pid and alive(psutil.Process(pid))
