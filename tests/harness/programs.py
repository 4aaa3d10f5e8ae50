"""Real Redis and real llama-server: conda-forge's b9222, or the one that KVMESH_LLAMA_SERVER names."""

import os

from kvmesh_cli.provision import programs


def llama_server():
    given = os.environ.get("KVMESH_LLAMA_SERVER")
    return programs.llama_server(given) if given else programs.install("llama-server", "llama.cpp 9222 cpu*")


def redis_server():
    return programs.redis_server(os.environ.get("KVMESH_REDIS_SERVER"))
