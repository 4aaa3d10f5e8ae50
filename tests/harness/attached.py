"""llama-server as its users run it: alone, in router mode, or behind a stand-in for llama-swap."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from harness.processes import Server, eventually, free_port


class UsersServer(Server):
    """With the server's defaults: four slots, unified KV and the RAM cache."""

    def __init__(self, program, folder, *flags, port=None, saves=True):
        self.port, self.slot_dir = port or free_port(), folder / "slots"
        self.slot_dir.mkdir(exist_ok=True)
        saving = ("--slot-save-path", self.slot_dir) if saves else ()
        command = [program, "--port", self.port, "-c", 8192, "-t", 1, *saving, *flags]
        # Router mode would also serve the models in the user's own cache.
        env = dict.fromkeys(("LLAMA_CACHE", "HF_HUB_CACHE"), str(folder / "no-models"))
        super().__init__(command, folder / f"server-{self.port}.log", self.port, env)

    def restart(self, model=None):
        self.stop()
        if model:
            self.command[self.command.index("-m") + 1] = str(model)
        return self.start().ready()

    def sleeping(self):
        return self.http.get("/props").json()["is_sleeping"]

    def loaded(self):
        return [each["id"] for each in self.http.get("/models").json()["data"] if each["status"]["value"] != "unloaded"]


class Swap:
    """llama-swap's /running, /v1/models and /upstream/MODEL/..., with one model loaded at a time."""

    def __init__(self, servers):
        self.servers, self.current, self.loads, self.lock = servers, None, [], threading.Lock()
        self.http = ThreadingHTTPServer(("127.0.0.1", free_port()), _SwapHandler)
        self.http.swap, self.url = self, f"http://127.0.0.1:{self.http.server_port}"
        threading.Thread(target=self.http.serve_forever, daemon=True).start()

    def load(self, name):
        with self.lock:
            if name != self.current:
                before, self.current = self.current, None
                if before:
                    self.servers[before].stop()
                if name:
                    self.servers[name].start().ready()
                    self.loads.append(name)
                self.current = name

    def close(self):
        self.http.shutdown()
        self.http.server_close()
        self.load(None)


class _SwapHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        swap, body = self.server.swap, self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.path == "/running":
            running = [{"model": swap.current, "state": "ready"}] if swap.current else []
            reply = httpx.Response(200, content=json.dumps({"running": running}))
        elif self.path == "/v1/models":
            reply = httpx.Response(200, json={"data": [{"id": name} for name in swap.servers]})
        elif self.path.startswith("/upstream/"):
            _, _, name, path = self.path.split("/", 3)
            swap.load(name)
            reply = swap.servers[name].http.request(self.command, f"/{path}", content=body)
        else:
            reply = httpx.Response(404, text="404 page not found")
        self.send_response(reply.status_code)
        self.send_header("content-type", reply.headers.get("content-type", "application/json"))
        self.end_headers()
        self.wfile.write(reply.content)

    do_POST = do_GET

    def log_message(self, *_):
        pass


def saved(mesh):
    eventually(lambda: not any(worker["unsaved_tokens"] for worker in mesh.workers()))
