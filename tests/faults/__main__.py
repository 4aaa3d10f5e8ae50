"""Runs faults against a fleet under load, prints the counts as JSON, and exits with 1 if any cost more than time."""

import argparse
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from faults.kinds import Faults
from faults.site import Site
from faults.traffic import Traffic
from harness.programs import llama_server, redis_server
from tiny_models import tiny_model

_UNSHARE = ["unshare", "--map-root-user", "--mount"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--faults", type=int, default=500)
parser.add_argument("--seconds", type=float, help="stop after this long, and leave out the freezes of 20 s")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--model", default="llama", help="a kind in tiny_models.py")
parser.add_argument("--only", default="", help="a part of the name of the faults to run")
parser.add_argument("--own-mounts", action="store_true", help=argparse.SUPPRESS)
options = parser.parse_args()

programs = llama_server(), redis_server(), tiny_model(options.model)
if not options.own_mounts and shutil.which("unshare") and not subprocess.run([*_UNSHARE, "true"]).returncode:
    os.execvp("unshare", [*_UNSHARE, sys.executable, "-m", "faults", "--own-mounts", *sys.argv[1:]])

folder, chance = Path(tempfile.mkdtemp(prefix="kvmesh-faults-")), random.Random(options.seed)
site, done, findings = Site(folder, *programs, own_mounts=options.own_mounts), Counter(), []
try:
    traffic, started = Traffic(site, options.seed), time.monotonic()
    kinds = Faults(site, traffic, chance, long_freezes=not options.seconds).kinds
    kinds = [kind for kind in kinds if options.only in kind.__name__]
    rounds = (chance.sample(kinds, len(kinds)) for _ in itertools.count())
    for fault in itertools.islice(itertools.chain.from_iterable(rounds), options.faults):
        if options.seconds and time.monotonic() > started + options.seconds:
            break
        time.sleep(chance.random() / 2)
        seen = len(traffic.findings)
        fault()
        done[fault.__name__] += 1
        print(time.strftime("%X"), done.total(), fault.__name__, *traffic.findings[seen:], file=sys.stderr)
    site.until_whole()
    traffic.stop()
    findings += [*traffic.findings, *site.leaks_while_idle()]
finally:
    findings += site.stop()
print(json.dumps({"faults": done.total(), "kinds": done, **traffic.counts, "findings": findings}, indent=2))
if findings:
    sys.exit(f"The logs are in {folder}")
shutil.rmtree(folder, ignore_errors=True)
