"""Export of a run's fitted model, with a script that refits it and the script's training data."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cloudpickle
import pandas as pd

from botpot.analysis.results import Results
from botpot.config.run_name import RunName
from botpot.data.columns import deduplicate_names
from botpot.evaluation.problem import Problem
from botpot.exceptions import InputError
from botpot.export.code_writer import CodeWriter
from botpot.files import replace_generated_files
from botpot.pipelines.ensemble import Ensemble
from botpot.pipelines.sample_weights import get_weight_arguments
from botpot.serialization import serialize_object
from botpot.storage.manifest import Manifest
from botpot.versions import VERSIONS_FILE, get_installed_versions, serialize_versions

EXPORTED_FILES = ("model.pkl", VERSIONS_FILE, "model.py", "training.parquet")

_SCRIPT_TEMPLATE = '''\
"""The model that botpot found, as code.

`build` returns the unfitted model. Running this file fits it on training.parquet and saves it as
rebuilt.pkl, which makes the same predictions as model.pkl.

It was written for {versions}.
"""

import pickle
{sys_import}from pathlib import Path

import pandas as pd
from threadpoolctl import threadpool_limits
{path_setup}
{imports}

HERE = Path(__file__).parent


def build():
    return {model}


def fit(data):
{assignments}
    # More threads would change the last digits.
    with threadpool_limits(1):
        return build().fit({arguments})


if __name__ == "__main__":
    model = fit(pd.read_parquet(HERE / "training.parquet"))
    (HERE / "rebuilt.pkl").write_bytes(pickle.dumps(model))
'''
_RESERVED = {"pickle", "sys", "Path", "pd", "threadpool_limits", "HERE", "build", "fit", "model"}
"""The names that the template defines, which a generated import must not shadow."""
_SCRIPT_DEPENDENCIES = ("python", "botpot", "scikit-learn", "lightgbm", "xgboost")


def export_model(
    results: Results, run_name: RunName, output_directory: Path, trial: int | None = None
) -> None:
    """Write `EXPORTED_FILES` for a run's model, or for its trial number `trial`.

    Raises
    ------
    InputError
        If the model cannot be written as code. The pickle and the versions are still written.
    """
    manifest = results.get_manifest(run_name)
    model = results.model(run_name.dataset, run_name.method, run_name.seed, trial)
    problem = results.load_problem(run_name)
    model_pickle = _serialize_model(model, manifest.import_root)
    files = {"model.pkl": model_pickle, VERSIONS_FILE: serialize_versions()}
    try:
        files |= _build_script_files(model, problem, manifest, run_name)
    except InputError as error:
        raise InputError(f"only {output_directory / 'model.pkl'} is written, as {error}") from error
    finally:
        replace_generated_files(output_directory, files)


def _serialize_model(model: Any, root: Path | None) -> bytes:
    """Pickle `model`, storing the modules in `root` by value: other programs cannot import them."""
    with ExitStack() as stack:
        for module in [m for name, m in list(sys.modules.items()) if _is_user_module(name, root)]:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return serialize_object(model)


def _build_script_files(
    model: Any, problem: Problem, manifest: Manifest, run_name: RunName
) -> dict[str, bytes]:
    """Return the contents of model.py and training.parquet, by file name."""
    dataset, config = problem.dataset, manifest.experiment.get_dataset(run_name.dataset)
    indices = dataset.trainable_indices if manifest.experiment.refit else problem.splits.train

    # Each script variable besides X maps to its original column name, if any, and its values.
    variables: dict[str, tuple[str | None, Any]] = {"y": (config.target, dataset.y)}
    arguments = ["X", "y"]
    for keyword in get_weight_arguments(model, dataset.weights):
        variables["weights"] = (config.weights, dataset.weights)
        argument = f"{keyword}=weights" if keyword.isidentifier() else f"**{{{keyword!r}: weights}}"
        arguments.append(argument)
    if isinstance(model, Ensemble) and model.bagging and dataset.groups is not None:
        variables["groups"] = (config.groups, dataset.groups)
        arguments.append("groups=groups")
    preferred_names = [column or variable for variable, (column, _) in variables.items()]
    column_names = deduplicate_names([*dataset.X, *preferred_names])[-len(preferred_names) :]
    extra_columns: dict[str, Any] = {}
    assignments = [f"X = data.drop(columns={column_names!r})"]
    for column, (variable, (_, values)) in zip(column_names, variables.items(), strict=True):
        extra_columns[column] = values[indices]
        assignments.append(f"{variable} = data[{column!r}].to_numpy()")
    X = dataset.X.iloc[indices].reset_index(drop=True)
    training_data = pd.concat([X, pd.DataFrame(extra_columns)], axis=1)

    writer = CodeWriter(_RESERVED)
    model_code, root = writer.format_value(model, depth=1), manifest.import_root
    needs_root = any(_is_user_module(module, root) for module, _ in writer.aliases)
    versions = get_installed_versions()
    dependencies = [f"{name} {versions[name]}" for name in versions if name in _SCRIPT_DEPENDENCIES]
    path_setup = f"\nsys.path.insert(0, {str(root)!r})  # For your own modules.\n"
    script = _SCRIPT_TEMPLATE.format(
        versions=", ".join(dependencies),
        sys_import="import sys\n" if needs_root else "",
        path_setup=path_setup if needs_root else "",
        imports=writer.format_imports(),
        model=model_code,
        assignments="\n".join(f"    {line}" for line in assignments),
        arguments=", ".join(arguments),
    )
    return {"model.py": script.encode(), "training.parquet": training_data.to_parquet(index=False)}


def _is_user_module(module_name: str, root: Path | None) -> bool:
    """Return whether the module's top-level package, other than botpot, is directly in `root`."""
    package = module_name.partition(".")[0]
    file: Any = getattr(sys.modules.get(package), "__dict__", {}).get("__file__")
    user_files = root and (root / f"{package}.py", root / package / "__init__.py")
    return package != "botpot" and bool(file and user_files and Path(file) in user_files)
