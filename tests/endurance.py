"""Many requests against a small quota: memory, open files, Redis and the store must stay flat.

uv run python tests/endurance.py [REQUESTS]
"""

import json
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import redis

from harness import programs
from harness.conversations import system, user
from harness.processes import Redis, Up
from tiny_models import tiny_model

_CLIENTS = 4
_ROUNDS = 10
_TURNS = 4
# Of the last reading over the middle one, by when every bounded buffer is full.
_MOST_GROWTH = 1.1


def converse(mesh, seed):
    chance = random.Random(seed)
    messages, salt = [system(chance.randrange(8), 90)], chance.choice([None] * 9 + [str(seed)])
    for _ in range(_TURNS):
        messages.append(user(chance.random(), 6))
        if chance.random() < 0.2:
            # A client that leaves at the first token.
            with mesh.stream(messages, max_tokens=50, cache_salt=salt) as response:
                assert next(response.iter_lines())
            messages.pop()
        else:
            messages.append(mesh.chat(messages, max_tokens=2, cache_salt=salt)["choices"][0]["message"])


def reading(mesh, client):
    children = psutil.Process(mesh.popen.pid).children()
    services = {f"{child.cmdline()[4]} {child.pid}": child for child in children}
    return {
        **{f"{name}: MB": child.memory_info().rss / 1e6 for name, child in services.items()},
        **{f"{name}: files": child.num_fds() for name, child in services.items()},
        "Redis: MB": client.info("memory")["used_memory"] / 1e6,
        "store: MB": sum(worker["store_bytes"] for worker in mesh.workers()) / 1e6,
    }


def main(requests):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback((server := Redis(programs.redis_server(), folder).start().ready()).stop)
        sizes = {"workers": 2, "slots": 2, "ctx": 1024, "threads": 1, "cache_size": "30MB", "staging_size": "8MB"}
        mesh = Up(folder, model=tiny_model(), llama_server=programs.llama_server(), redis=server.url, **sizes)
        stack.callback(mesh.start().stop)
        mesh.ready()
        pool, share, readings = stack.enter_context(ThreadPoolExecutor(_CLIENTS)), requests // _ROUNDS // _TURNS, []
        for number in range(_ROUNDS):
            list(pool.map(converse, [mesh] * share, range(number * share, (number + 1) * share)))
            readings.append(reading(mesh, redis.Redis.from_url(server.url)))
            print(json.dumps({name: round(value, 1) for name, value in readings[-1].items()}), flush=True)
        middle, last = readings[_ROUNDS // 2 - 1], readings[-1]
        # A few connections come and go.
        grown = [name for name in last if last[name] > _MOST_GROWTH * middle[name] + 4 * name.endswith("files")]
        assert not grown, grown
        assert "Traceback" not in mesh.log.read_text()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20_000)
