"""Builds the wheel. pyproject.toml has the settings, and this file only renames one module."""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildPackage(build_py):
    """Installs hvdarts.py as the package's __init__.py, and leaves this file out."""

    def find_package_modules(self, package: str, package_dir: str) -> list[tuple[str, str, str]]:
        return [
            (package, "__init__" if (package, module) == ("hvdarts", "hvdarts") else module, file)
            for _, module, file in super().find_package_modules(package, package_dir)
            if (package, module) != ("hvdarts", "setup")
        ]


setup(cmdclass={"build_py": BuildPackage})
