"""The built wheel, installed outside the checkout with nothing beside it."""

import hashlib
import json
import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    venv.create(folder / "env")
    pip = [sys.executable, "-m", "pip", "--python", folder / "env/bin/python"]
    subprocess.run([*pip, "install", "--no-index", "--no-deps", *folder.glob("*.whl")], check=True)
    return folder / "env"


def test_the_client_needs_no_dependencies(environment):
    code = "import akv.agent.backends.chat, akv.agent.policies, akv.agent.types; print(akv.__file__)"
    assert str(environment) in subprocess.check_output([environment / "bin/python", "-c", code], text=True)


@pytest.mark.parametrize(
    ("command", "extra"),
    [("serve model", "system"), ("demo", "system"), ("replay trace --url http://127.0.0.1 --policy full", "lab")],
)
def test_a_command_names_the_extra_that_it_lacks(environment, command, extra):
    result = subprocess.run([environment / "bin/akv", *command.split()], capture_output=True, text=True)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert f"akv-agent[{extra}]" in result.stderr


def test_the_token_counter_names_the_extra_that_it_lacks(environment):
    code = "from akv.agent.policies.utils.tokenization import ModelTokenCounter\nModelTokenCounter('model')"
    result = subprocess.run([environment / "bin/python", "-c", code], capture_output=True, text=True)
    assert "pip install 'akv-agent[lab]'" in result.stderr.splitlines()[-1]


def test_the_wire_check_matches_and_names_the_wheels_files(environment):
    report = json.loads(subprocess.check_output([environment / "bin/akv", "check", "wire", "--json"]))
    assert report["ok"]
    assert [run["body_bytes"] for run in report["runs"]] == [8_820, 8_954, 15_096, 15_330, 25_110, 25_494]

    with zipfile.ZipFile(next(environment.parent.glob("*.whl"))) as wheel:
        names = sorted(name for name in wheel.namelist() if name.startswith("akv/"))
        listing = "".join(f"{hashlib.sha256(wheel.read(name)).hexdigest()}  {name[4:]}\n" for name in names)
    assert "akv/py.typed" in names
    assert report["artifact"]["folder"].startswith(str(environment))
    assert report["artifact"]["sha256"] == hashlib.sha256(listing.encode()).hexdigest()


def test_a_reader_that_has_left_causes_no_traceback(environment):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        result = subprocess.run([environment / "bin/akv", "check", "wire"], stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (141, b"")


def test_the_wheel_carries_the_kernels_sources(environment):
    installed = {path.name for path in environment.rglob("akv/system/kernels/cpp/*")}
    assert installed == {path.name for path in (ROOT / "src/akv/system/kernels/cpp").iterdir()}
