import json

import pytest

from scripts.generate.typescript import PACKAGE_DIRECTORY, install_packages


@pytest.fixture
def project(tmp_path):
    """A strict TypeScript project in which `tocsin` is the package's source."""
    install_packages()
    package = json.loads((PACKAGE_DIRECTORY / "package.json").read_text())
    # Node.js does not strip types inside node_modules, so the project imports itself by name.
    exports = {
        name: path.replace("./dist/", "./src/").replace(".js", ".ts")
        for name, path in package["exports"].items()
    }
    config = {"extends": str(PACKAGE_DIRECTORY / "tsconfig.json"), "include": ["*.ts", "*.tsx"]}
    (tmp_path / "package.json").write_text(
        json.dumps({"name": "tocsin", "type": "module", "exports": exports})
    )
    (tmp_path / "tsconfig.json").write_text(json.dumps(config))
    for name in ("src", "node_modules"):
        (tmp_path / name).symlink_to(PACKAGE_DIRECTORY / name)
    return tmp_path
