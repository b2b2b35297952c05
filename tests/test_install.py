"""The package as a user gets it: in a new environment, away from the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path
from urllib.parse import quote

import pytest

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

ROOT = Path(__file__).resolve().parents[1]


class Environment:
    """A new virtual environment that holds only our torch, linked to save its download."""

    def __init__(self, folder):
        self.folder, self.prefix = folder, folder / "venv"
        venv.create(self.prefix, with_pip=True)
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": self.prefix}))
        torch = metadata.distribution("torch")
        for top in {file.parts[0] for file in torch.files} - {".."}:
            (self.site / top).symlink_to(torch.locate_file(top))

    def run(self, program, *args, code=0):
        done = subprocess.run(
            [self.prefix / "bin" / program, *args],
            cwd=self.folder,
            env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == code, done.stderr
        return done

    def install(self, requirement):
        self.run("pip", "install", "--no-compile", requirement)

    def assert_runs_the_demo(self):
        where = self.run("python", "-c", "import kvlink; print(kvlink.__file__)").stdout
        assert Path(where.strip()).parent == self.site / "kvlink"
        assert (self.site / "kvlink" / "py.typed").is_file()
        report = json.loads(self.run("kvlink", "demo", "--json", "--max-new-tokens", "5").stdout)
        assert report["matches"] is True
        assert len(report["token_ids"]) == 5


def test_a_wheel_runs_the_demo_once_it_has_the_hf_extra(tmp_path):
    # With no flag, `build` makes the wheel from the sdist, and so tries both.
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    environment = Environment(tmp_path)
    environment.install(wheel)
    (line,) = environment.run("kvlink", "demo", code=1).stderr.splitlines()
    assert "hf extra" in line
    environment.install(f"{wheel}[hf]")
    environment.assert_runs_the_demo()


def test_an_install_from_a_git_url_runs_the_demo(tmp_path):
    environment = Environment(tmp_path)
    # Older versions of pip refuse a URL with no host in this form.
    environment.install(f"kvlink[hf] @ git+file://localhost{quote(str(ROOT))}")
    environment.assert_runs_the_demo()
