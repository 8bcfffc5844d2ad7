"""What `pip install .` gives, which an editable install can't show."""

import configparser
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
INSTALLED_AS = {"redteam": "redteam"} | {
    name: f"redteam/{name}" for name in ("attacks", "audits", "datasets_cfg")
}


def test_a_wheel_holds_every_file_and_entry_point(tmp_path):
    expected = {}
    for folder, package in INSTALLED_AS.items():
        copy = shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__", ".*")
        )
        files = filter(Path.is_file, copy.rglob("*"))
        expected |= {f"{package}/{file.relative_to(copy).as_posix()}": file.read_bytes() for file in files}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    # Without isolation, it builds with the installed setuptools and fetches nothing.
    subprocess.run(
        [sys.executable, "-P", "-m", "build", "--wheel", "--no-isolation"], cwd=tmp_path, check=True
    )

    (path,) = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(path) as wheel:
        held = {name: wheel.read(name) for name in wheel.namelist()}
    packaged = {name: content for name, content in held.items() if ".dist-info/" not in name}
    assert packaged.keys() == expected.keys()
    assert packaged == expected

    points = configparser.ConfigParser()
    points.read_string(next(held[name] for name in held if name.endswith("/entry_points.txt")).decode())
    attacks = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][
        "redteam.attacks"
    ]
    assert dict(points["redteam.attacks"]) == attacks
    assert dict(points["console_scripts"]) == {"redteam": "redteam.cli:main"}
    for target in (*attacks.values(), "redteam.cli:main"):
        module = target.partition(":")[0].replace(".", "/")
        assert {f"{module}.py", f"{module}/__init__.py"} & packaged.keys(), target
