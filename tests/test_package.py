"""The built wheel, installed outside the checkout with nothing beside it."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    venv.create(folder / "env")
    pip = [sys.executable, "-m", "pip", "--python", folder / "env/bin/python"]
    subprocess.run([*pip, "install", "--no-index", *folder.glob("*.whl")], check=True)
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


def test_the_wheel_carries_the_kernels_sources(environment):
    installed = {path.name for path in environment.rglob("akv/system/kernels/cpp/*")}
    assert installed == {path.name for path in (ROOT / "src/akv/system/kernels/cpp").iterdir()}
