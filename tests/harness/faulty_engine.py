"""Stands in for llama-server and passes everything on to the real one, except where a request asks for a fault.

It also records the bodies that it gets. REAL_ENGINE and RECORD are in the environment. With NEWER_FORMAT it acts as
a future release, whose slot files have a version that nobody knows.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import aiohttp
from aiohttp import web

arguments = sys.argv[1:]
socket = arguments[arguments.index("--host") + 1]
inner = socket.replace("engine.sock", "inner.sock")
Path(inner).unlink(missing_ok=True)
subprocess.Popen([os.environ["REAL_ENGINE"], *(inner if word == socket else word for word in arguments)])


def shift_version(request, body, action, by):
    if os.environ.get("NEWER_FORMAT") and request.query.get("action") == action:
        with Path(socket).with_name(json.loads(body)["filename"]).open("r+b") as file:
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, 4)[0] + by]), 4)


async def relay(request):
    body = await request.read()
    shift_version(request, body, "restore", -50)
    if request.path.startswith("/v1/"):
        with Path(os.environ["RECORD"]).open("ab") as record:
            record.write(body.replace(b"\n", b" ") + b"\n")
        if fault := json.loads(body).get("fault"):
            return web.Response(status=fault["status"], text=fault["body"], content_type=fault["type"])
    try:
        async with (
            aiohttp.ClientSession(connector=aiohttp.UnixConnector(inner)) as session,
            session.request(request.method, f"http://localhost{request.path_qs}", data=body) as reply,
        ):
            shift_version(request, body, "save", 50)
            return web.Response(status=reply.status, body=await reply.read(), content_type=reply.content_type)
    except aiohttp.ClientConnectionError:
        return web.json_response({"error": {"message": "loading"}}, status=503)


app = web.Application()
app.router.add_route("*", "/{path:.*}", relay)
web.run_app(app, path=socket)
