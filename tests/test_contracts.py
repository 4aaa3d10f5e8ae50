"""The protos and what is generated from them."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_generated_stubs_are_current(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/generate_stubs.py", tmp_path], check=True, capture_output=True)
    fresh, committed = (
        {f.name: f.read_text() for f in root.glob("kvmesh/v1/*_pb2*")} for root in (tmp_path, ROOT / "src")
    )
    assert fresh
    assert fresh == committed, "run: uv run python scripts/generate_stubs.py"


def test_every_rpc_is_documented():
    for proto in ROOT.glob("protos/**/*.proto"):
        text = proto.read_text()
        assert len(re.findall(r"//.*\n\s*rpc ", text)) == len(re.findall(r"^\s*rpc ", text, re.MULTILINE)) > 0
