"""Half a minute of the fault run in tests/faults."""

import json
import subprocess
import sys
from pathlib import Path


def test_faults_cost_only_time():
    command = [sys.executable, "-m", "faults", "--seconds", "30"]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = json.loads(done.stdout)
    assert min(counts["faults"], counts["answers"], counts["reused tokens"], counts["histories checked"]) > 0
