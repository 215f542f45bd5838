import shutil
import subprocess
import sys
import zipfile

from tests.deploy.tools import ROOT


def test_wheel_has_the_example_definitions_but_no_npm_files(tmp_path):
    # Without .gitignore, as in the Dockerfile.
    for name in ("libs", "services", "examples"):
        shutil.copytree(
            ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("node_modules", "__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    for project in ("examples/react", "libs/typescript"):
        for name in ("node_modules", "dist"):
            (tmp_path / project / name).mkdir(exist_ok=True)
            (tmp_path / project / name / "index.js").touch()
    subprocess.run([sys.executable, "-m", "build", "--wheel"], cwd=tmp_path, check=True)
    [wheel] = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {"tocsin_cli/examples/order-shipped.yaml", "tocsin_admin/web/static/tocsin-inbox.js"} <= {*names}
    assert [name for name in names if {"node_modules", "dist", "react"} & {*name.split("/")}] == []
