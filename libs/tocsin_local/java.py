"""Locating a Java runtime and downloading JARs with Maven."""

import os
import re
import shutil
import ssl
import subprocess
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

lazy from cryptography import x509
lazy from cryptography.hazmat.primitives.serialization import BestAvailableEncryption, pkcs12

from tocsin_local.cache import ensure_cached, get_cache_directory, install_conda_package
from tocsin_local.errors import ProgramUnavailableError

MIN_MAJOR_VERSION = 17
DOWNLOAD_MAJOR_VERSION = 25

_COPY_DEPENDENCIES = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"
_POM = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>tocsin</groupId><artifactId>local</artifactId><version>1</version>
  <dependencies>{}</dependencies>
</project>
"""
_DEPENDENCY = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"


def find_java() -> Path:
    """Return the installed `java` if it is at least MIN_MAJOR_VERSION; otherwise download one."""
    if java := shutil.which("java"):
        output = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
        if (version := re.search(r'version "(\d+)', output)) and int(version[1]) >= MIN_MAJOR_VERSION:
            return Path(java)
    return install_conda_package("openjdk", str(DOWNLOAD_MAJOR_VERSION)) / "lib/jvm/bin/java"


def fetch_jars(name: str, artifacts: Sequence[str], java: Path) -> Path:
    """Return a directory with `artifacts` (each `group:artifact:version`) and their dependencies."""

    def download_artifacts(directory: Path) -> None:
        maven = shutil.which("mvn") or install_conda_package("maven", "3") / "bin/mvn"
        print(f"Downloading {name} with Maven into {directory} (once; up to a minute)", file=sys.stderr)
        dependencies = "".join(_DEPENDENCY.format(*artifact.split(":")) for artifact in artifacts)
        (directory / "pom.xml").write_text(_POM.format(dependencies))
        command = [maven, "-B", "-q", _COPY_DEPENDENCIES, "-DincludeScope=runtime", "-DoutputDirectory=libs"]
        environment = dict(os.environ)
        if java.is_relative_to(get_cache_directory()):
            trust_options = _write_trust_store(directory)
            environment["JAVA_HOME"] = str(java.parent.parent)
            environment["MAVEN_OPTS"] = f"{trust_options} {environment.get('MAVEN_OPTS', '')}"
        result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
        if result.returncode:
            raise ProgramUnavailableError(f"Maven could not download {name}:\n{result.stdout}{result.stderr}")

    return ensure_cached(name, download_artifacts) / "libs"


def _write_trust_store(directory: Path) -> str:
    """Write the system CA certificates to a trust store in `directory`, and return the JVM options for it.

    The trust store of a downloaded JVM lacks private CAs, such as that of a corporate proxy.
    """
    # Some old root certificates have serial number zero, which triggers a warning.
    with warnings.catch_warnings(action="ignore"):
        authorities = [
            pkcs12.PKCS12Certificate(x509.load_der_x509_certificate(der), str(index).encode())
            for index, der in enumerate(ssl.create_default_context().get_ca_certs(binary_form=True))
        ]
    if not authorities:
        return ""
    # The certificates are public, but PKCS#12 requires a password.
    store = pkcs12.serialize_java_truststore(authorities, BestAvailableEncryption(b"changeit"))
    (directory / "trust.p12").write_bytes(store)
    return "-Djavax.net.ssl.trustStore=trust.p12 -Djavax.net.ssl.trustStorePassword=changeit"
