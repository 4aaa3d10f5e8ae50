"""Stands in for llama-server and passes everything on to the real one, except where a request asks for a fault.

It also records the bodies that it gets. REAL_ENGINE and RECORD are in the environment.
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
subprocess.Popen([os.environ["REAL_ENGINE"], *(inner if word == socket else word for word in arguments)])


async def relay(request):
    body = await request.read()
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
            return web.Response(status=reply.status, body=await reply.read(), content_type=reply.content_type)
    except aiohttp.ClientConnectionError:
        return web.json_response({"error": {"message": "loading"}}, status=503)


app = web.Application()
app.router.add_route("*", "/{path:.*}", relay)
web.run_app(app, path=socket)
