"""Install commands for optional dependencies."""

import shlex
from importlib.metadata import requires


def format_install_command(extra: str) -> str:
    """Return a pip command that lists the packages of `extra`, so it works for any paracap install."""
    requirements = (line.partition(";") for line in requires("paracap") or ())
    packages = [name.strip() for name, _, marker in requirements if marker.split()[-1:] == [f"'{extra}'"]]
    return shlex.join(["pip", "install", *packages])
