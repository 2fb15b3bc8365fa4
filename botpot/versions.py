"""The versions of Python and of the libraries that results and saved models depend on."""

import json
import platform
from importlib import metadata

VERSIONS_FILE = "versions.json"
"""The name of the file that is written beside each saved model."""

_DISTRIBUTIONS = (
    "botpot",
    "deap",
    "lightgbm",
    "numpy",
    "optuna",
    "pandas",
    "scikit-learn",
    "scipy",
    "tpot",
    "xgboost",
)


def get_installed_versions() -> dict[str, str]:
    """Return the versions by name. A library without package metadata is omitted."""
    versions = {"python": platform.python_version()}
    for name in _DISTRIBUTIONS:
        for distribution in metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions


def serialize_versions() -> bytes:
    """Return the content of `VERSIONS_FILE`."""
    return json.dumps(get_installed_versions(), indent=2).encode()
