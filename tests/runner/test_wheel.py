import shutil
import subprocess
import sys
from pathlib import Path

from runner.commands import SCRIPTS, SECONDS

ROOT = Path(__file__).parents[2]


def test_the_installed_command_watches_a_script_and_explains_its_finding(monkeypatch):
    shutil.copytree(ROOT / "initwatch", "source/initwatch", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", "site", "./source"], check=True)
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()))

    def initwatch(*arguments):
        return subprocess.run(["site/bin/initwatch", *arguments], capture_output=True, text=True, timeout=SECONDS)

    # A checkout that is installed too would supply whatever the wheel lacks.
    Path("where.py").write_text(
        f"import runpy, sys\nsys.path.append({str(SCRIPTS)!r})\n"
        "runpy.run_module('with_updates_by_hand')\n"
        "print(*(module.__file__ for name, module in sys.modules.items() if name.startswith('initwatch')), sep='\\n')"
    )
    done = initwatch("run", "where.py", "--broken")
    _bits, *files = done.stdout.splitlines()
    assert {Path(file).is_relative_to(Path("site").resolve()) for file in files} == {True}
    assert "initwatch explain exploding" in done.stderr
    assert initwatch("explain", "exploding").returncode == 0
    assert initwatch("report", "runs").returncode == 1
