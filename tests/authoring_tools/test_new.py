import subprocess
import sys
from pathlib import Path

import pytest

from opserve.libraries.build import find_compiler, find_nvcc


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("language", "suffix"), [("python", "py"), ("cpp", "cc"), ("cuda", "cu")])
def test_what_it_writes_passes_its_own_test_and_the_check(run, language, suffix):
    if language != "python" and not (find_compiler() and (language == "cpp" or find_nvcc())):
        pytest.skip("needs a compiler")
    result = run("new", "my_swish", "--language", language)
    assert {p.name for p in Path("my_swish").iterdir()} == {
        f"my_swish.{suffix}",
        "test_my_swish.py",
    }
    assert f"opserve check my_swish.{'py' if language == 'python' else 'so'}" in result.output
    assert ("opserve build" in result.output) == (language != "python")
    command = [sys.executable, "-m", "pytest", "-q"]
    tested = subprocess.run(command, cwd="my_swish", capture_output=True, text=True, check=False)
    assert "3 passed" in tested.stdout, tested.stdout


def test_it_never_overwrites(run):
    assert run("new", "mine").exit_code == 0
    Path("mine/mine.py").write_text("edited")
    result = run("new", "mine")
    assert result.exit_code != 0
    assert "exists already" in result.stderr
    assert Path("mine/mine.py").read_text() == "edited"


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        *((name, "letters, digits") for name in ("", "a/b", "my-op", "1st", "é", "a\n", "x" * 65)),
        *((name, "standard operators") for name in ("relu", "standard")),
        *((name, "hide the Python module") for name in ("json", "numpy", "conftest")),
    ],
)
def test_a_bad_name_is_refused(run, name, reason):
    result = run("new", name)
    assert result.exit_code == 2
    assert reason in result.stderr
    assert not [*Path().iterdir()]
