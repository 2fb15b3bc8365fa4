"""The search as scikit-learn estimators."""

import numbers
import os
import signal
import tempfile
import time
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_consistent_length, check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from botpot.analysis import Results, load
from botpot.analysis.leaderboard import leaderboard
from botpot.analysis.results import RUN_COLUMNS
from botpot.config.experiment import DEFAULT_METHOD, Experiment
from botpot.config.single_run import build_single_run
from botpot.data.columns import deduplicate_names
from botpot.data.dataset import Dataset, Task, normalize_weights
from botpot.exceptions import InputError, SearchError, build_unknown_name_error
from botpot.execution.child_process import start_fork_server
from botpot.execution.dataset_loading import EstimatorInputs
from botpot.execution.estimator_arguments import name_objectives, name_operators, validate_features
from botpot.execution.initialization import initialize_experiment, read_stored_settings
from botpot.execution.launcher import run_worker
from botpot.execution.resources import get_usable_cpu_count
from botpot.execution.worker import ExitReason, WorkerConfig
from botpot.pipelines.sample_weights import use_default_sklearn_config
from botpot.pipelines.space import Space
from botpot.pipelines.symbolic import format_formula
from botpot.storage.experiment_directory import ExperimentDirectory
from botpot.storage.fingerprint import ObjectNamer, create_object_namer

DEFAULT_MAX_TIME_SECONDS = 60


# Each subclass prepends its summary line to this docstring.
class _BOTPOT(BaseEstimator):
    """
    Parameters
    ----------
    max_time : float or str, optional
        The wall-time budget of `fit`, including the final refit, in seconds or as text like
        ``"10m"``. If `max_evaluations` is also None, it is 60 seconds.
    max_evaluations : int, optional
        The number of pipelines to evaluate. Without `max_time`, it makes a seeded search
        reproducible.
    patience : int, optional
        Stop after this many consecutive trials without improvement.
    stop_score : float, optional
        Stop when the cross-validated metric reaches this value. It is not negated for error
        metrics: a mean squared error is positive.
    method : str or dict, default="tpot-bo-race"
        The name of the search method, or a dict of its ``name`` and options.
    space : str, dict or Space, default="default"
        The search space. A dict has the keys of an experiment file's ``[space]``.
    operators : dict, optional
        Changes to the space: ``include``, ``exclude``, ``ranges``, ``add`` and ``start``, as in an
        experiment file's ``[operators]``. ``add`` and ``start`` also accept estimator objects.
    population_size : int, optional
        The number of pipelines per generation. By default it is between 5 and 100, depending on
        the budget.
    scoring : str or callable, optional
        The metric to optimise, as a scikit-learn scorer or its name. The default is mean squared
        error for regression and log loss for classification.
    objectives : list, optional
        Additional objectives to trade off against `scoring`: ``"nodes"``, ``"leaves"``,
        ``"complexity"``, ``"features"``, ``"gap"``, or scorers by name or as callables.
    validation_size : float, default=0
        The fraction of rows that is excluded from the folds and used to select the final model
        from the Pareto front.
    cv : int, splitter or iterable, optional
        The number of shuffled folds, stratified for classification, or any other value that
        scikit-learn accepts as `cv`. The default is five folds, which are repeated for a small
        dataset and replaced by a single split for a large one.
    ensemble : int, optional
        The maximum number of pipelines in the final model. With 0, only the best pipeline is
        refitted. The default is 20 for ``"tpot-bo-race"`` and 0 for the other methods.
    eval_timeout : float or str, optional
        The wall-time limit for evaluating one pipeline, in seconds or as text like ``"2m"``. By
        default it depends on the budget.
    memory_limit : int or str, optional
        The memory limit for evaluating one pipeline, in bytes or as text like ``"4GB"``. The
        default is 80% of the available memory, divided by the number of CPUs in use.
    n_jobs : int, optional
        The number of CPUs to use. None means one, -1 means all, -2 all but one, and so on.
    random_state : int or RandomState, optional
        The seed of the search, the folds and every model.
    output_dir : path-like, optional
        The experiment directory. Fitting again with the same directory resumes the search. By
        default a temporary directory is used and deleted.

    Attributes
    ----------
    pipeline_ : estimator
        The final ensemble or pipeline. It takes the raw columns, and can be cloned.
    members_ : pandas.DataFrame
        The pipelines in `pipeline_` and their weights.
    trials_ : pandas.DataFrame
        One row for each trial.
    leaderboard_ : pandas.DataFrame
        The best trial of each of the best structures. A structure is a pipeline without its
        hyperparameter values.
    pareto_front_ : pandas.DataFrame
        The trials that no other trial dominates in the loss and the `objectives`, or by default in
        the loss and the number of operators. With `objectives`, the column ``estimator`` holds each
        trial's unfitted estimator.
    formula_ : str or None
        The model as a formula, if it consists of columns, arithmetic and a final linear model.
    cv_loss_ : float
        The cross-validated loss of `pipeline_`; lower is better. It is optimistic, because the
        search selected the model by this loss.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : numpy.ndarray
        The column names seen in `fit`. It is defined only if they are all strings.
    """

    _task: ClassVar[Task]
    # Metadata routing cannot infer these from the signature of `fit`, which takes them as keywords.
    __metadata_request__fit: ClassVar = {"sample_weight": None, "groups": None}
    # These defaults apply to unpickled estimators that lack the instance attributes.
    patience: int | None = None
    stop_score: float | None = None
    operators: dict[str, Any] | None = None
    objectives: Sequence[Any] | None = None
    validation_size = 0.0

    def __init__(
        self,
        *,
        max_time: float | str | None = None,
        max_evaluations: int | None = None,
        patience: int | None = None,
        stop_score: float | None = None,
        method: str | dict[str, Any] = DEFAULT_METHOD,
        space: str | dict[str, Any] | Space = "default",
        operators: dict[str, Any] | None = None,
        population_size: int | None = None,
        scoring: Any = None,
        objectives: Sequence[Any] | None = None,
        validation_size: float = 0.0,
        cv: Any = None,
        ensemble: int | None = None,
        eval_timeout: float | str | None = None,
        memory_limit: int | str | None = None,
        n_jobs: int | None = None,
        random_state: Any = None,
        output_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self.max_time = max_time
        self.max_evaluations = max_evaluations
        self.patience = patience
        self.stop_score = stop_score
        self.method = method
        self.space = space
        self.operators = operators
        self.population_size = population_size
        self.scoring = scoring
        self.objectives = objectives
        self.validation_size = validation_size
        self.cv = cv
        self.ensemble = ensemble
        self.eval_timeout = eval_timeout
        self.memory_limit = memory_limit
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.output_dir = output_dir

    def fit(self, X: Any, y: Any, **params: Any) -> Self:
        """Run the search and fit the final model.

        A keyboard interrupt ends the search early, and keeps the best model so far.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (n_samples, n_features)
            The features. Columns may hold numbers, dates, categories, text and missing values.
        y : array-like of shape (n_samples,)
            The target, without missing values.
        **params : array-like of shape (n_samples,)
            As in `GridSearchCV`, ``sample_weight`` weights the rows in fitting and scoring, and
            ``groups`` labels the rows so that no group spans two folds.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        InputError
            If the data or a parameter is invalid. It is a `ValueError`.
        SearchError
            If the search cannot produce a model. It is a `RuntimeError`.
        KeyboardInterrupt
            If the search is interrupted before any trial is complete.
        """
        start_time = time.monotonic()
        start_fork_server()
        dataset = self._build_dataset(X, y, params)
        config = WorkerConfig(slots=self._resolve_n_jobs())
        cv = None if isinstance(self.cv, numbers.Integral) else self.cv
        keep_output = self.output_dir is not None
        with nullcontext(self.output_dir) if keep_output else tempfile.TemporaryDirectory() as path:
            directory = ExperimentDirectory(str(path))
            name_object = create_object_namer(directory)
            operators, objects = name_operators(self.operators or {}, name_object)
            objectives, functions = name_objectives(self.objectives, name_object)
            objects |= functions
            custom = {"scorer": self.scoring} if callable(self.scoring) else {}
            custom |= {"space": self.space} if isinstance(self.space, Space) else {}
            custom |= {"objects": objects} if objects else {}
            inputs = EstimatorInputs(dataset=dataset, cv=cv, custom=custom)
            experiment = self._build_experiment(directory, operators, objectives, name_object)
            manifest = initialize_experiment(experiment, directory, inputs=inputs)
            identifier_notes = [
                f'column "{column}" is left out, {dataset.schema.unused[column]}'
                for column in dataset.schema.identifier_columns
            ]
            # "table" is the default name of a dataset that has no source file.
            for note in (*manifest.tables["table"].notes, *identifier_notes):
                warnings.warn(note, stacklevel=2)
            worker_exit = run_worker(directory, config, start_time=start_time)
            stop_signal = worker_exit.signal
            is_cancelled = worker_exit.reason == ExitReason.CANCELLED
            if stop_signal and stop_signal != signal.SIGINT and not is_cancelled:
                # The worker intercepted the signal, so the application's handler has not run yet.
                signal.raise_signal(stop_signal)
            results = load(directory.path)
            [run] = results.summaries.values()
            if run["state"] == "failed":
                raise SearchError(run["reason"])
            if stop_signal and run["cv_loss"] is None:
                raise KeyboardInterrupt
            if stop_signal:
                warnings.warn(f"interrupted after {run['trials']} trials", stacklevel=2)
            self._store_results(results, functions)
            for trial in run["starts"] or ():
                if trial["loss"] is None:
                    warnings.warn(f"{trial['pipeline']} failed: {trial['error']}", stacklevel=2)
        return self

    def _store_results(self, results: Results, functions: dict[str, Any]) -> None:
        """Set the fitted attributes.

        `functions` has the callable objectives by stored name. Their own names label their columns.
        """
        [(run_name, run)] = results.summaries.items()
        front = results.front_of(run_name)
        if self.objectives:
            estimators = results.build_estimators(run_name, front.number)
            front["estimator"] = pd.Series(estimators, dtype=object)
        names = [getattr(function, "__name__", key) for key, function in functions.items()]
        columns = deduplicate_names([*results.trials, *names])
        labels = dict(zip(functions, columns[len(results.trials.columns) :], strict=True))
        self.pipeline_ = results.model()
        self.trials_ = results.trials.drop(columns=RUN_COLUMNS).rename(columns=labels)
        self.members_ = pd.DataFrame(run["members"])
        self.leaderboard_ = leaderboard(results, "table").drop(columns=RUN_COLUMNS)
        self.pareto_front_ = front.rename(columns=labels)
        self.formula_ = format_formula(self.pipeline_)
        self.cv_loss_ = run["cv_loss"]

    def predict(self, X: Any) -> np.ndarray:
        """Predict the target with the final model.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (n_samples, n_features)
            The features, with the same columns as in `fit`.

        Returns
        -------
        numpy.ndarray of shape (n_samples,)
            The predicted values or class labels.
        """
        X = self._prepare_features(X)
        with use_default_sklearn_config():
            return self.pipeline_.predict(X)

    def _build_dataset(self, X: Any, y: Any, params: dict[str, Any]) -> Dataset:
        """Validate the arguments of `fit`, and convert them to a dataset."""
        keywords = ["sample_weight", "groups"]
        if unknown_keys := params.keys() - keywords:
            raise build_unknown_name_error("keyword", min(unknown_keys), keywords, "fit")
        weights, groups = params.get("sample_weight"), params.get("groups")
        X = validate_features(X, self)
        validate_data(self, X, y, skip_check_array=True)
        y = y if isinstance(y, pd.Series) else column_or_1d(y, warn=True)
        check_consistent_length(X, y, weights, groups)
        if pd.isna(y).any():
            # Dropping those rows would shift the row indices that `cv` may contain.
            raise InputError("Input y contains NaN; leave out the rows that have no target")
        stored = self.output_dir is not None and read_stored_settings(
            ExperimentDirectory(self.output_dir), "table"
        )
        column_types = stored.column_types if stored else None
        dataset = Dataset.from_arrays(X, y, self._task, column_types=column_types)
        if weights is not None:
            weights = normalize_weights(weights, "sample_weight")
        if groups is not None:
            groups = pd.factorize(np.asarray(groups), use_na_sentinel=False)[0]
        return replace(dataset, weights=weights, groups=groups)

    def _prepare_features(self, X: Any) -> Any:
        """Validate `X` for prediction, and drop its column names if `fit` had none."""
        check_is_fitted(self, "pipeline_")
        X = validate_features(X, self)
        validate_data(self, X, reset=False, skip_check_array=True)
        return X if hasattr(self, "feature_names_in_") or issparse(X) else np.asarray(X)

    def _resolve_n_jobs(self) -> int:
        """Return the number of worker slots, following joblib's convention for `n_jobs`."""
        if self.n_jobs is None:
            return 1
        if not isinstance(self.n_jobs, numbers.Integral) or self.n_jobs == 0:
            raise InputError(f"n_jobs must be a non-zero integer, not {self.n_jobs!r}")
        return self.n_jobs if self.n_jobs > 0 else max(1, get_usable_cpu_count() + 1 + self.n_jobs)

    def _resolve_seed(self, directory: ExperimentDirectory) -> int:
        """Return an integer `random_state`, or else a resumed search's seed, or else a new seed."""
        if isinstance(self.random_state, numbers.Integral):
            return int(self.random_state)
        if directory.manifest_file.exists():
            return directory.read_manifest().experiment.seeds[0]
        return int(check_random_state(self.random_state).randint(2**31))

    def _build_experiment(
        self,
        directory: ExperimentDirectory,
        operators: dict[str, Any],
        objectives: list[str],
        name_object: ObjectNamer,
    ) -> Experiment:
        """Convert the parameters to an experiment with one run and no held-out rows."""
        fold_settings = {"folds": self.cv} if isinstance(self.cv, numbers.Integral) else {}
        dataset_settings = {
            "target": "y",
            "metric": name_object(self.scoring) if callable(self.scoring) else self.scoring,
            "eval_timeout": self.eval_timeout,
            "memory_limit": self.memory_limit,
        }
        return build_single_run(
            name=type(self).__name__,
            dataset=dataset_settings,
            method=self.method if isinstance(self.method, dict) else {"name": self.method},
            seed=self._resolve_seed(directory),
            ensemble=self.ensemble,
            budget={"time": self.max_time, "evaluations": self.max_evaluations},
            default_time_seconds=DEFAULT_MAX_TIME_SECONDS,
            validation={"test_size": 0, "validation_size": self.validation_size, **fold_settings},
            space=name_object(self.space) if isinstance(self.space, Space) else self.space,
            objectives=objectives,
            operators=operators,
            population=self.population_size,
            stop={"patience": self.patience, "score": self.stop_score},
            refit=manifest.experiment.refit if (manifest := directory.find_manifest()) else True,
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = tags.input_tags.sparse = True
        return tags


class BOTPOTRegressor(RegressorMixin, _BOTPOT):
    __doc__ = f"Search for a regression pipeline.\n{_BOTPOT.__doc__}"
    _task = "regression"


class BOTPOTClassifier(ClassifierMixin, _BOTPOT):
    __doc__ = f"Search for a classification pipeline.\n{_BOTPOT.__doc__}"
    _task = "classification"

    @property
    def classes_(self) -> np.ndarray:
        """The class labels, in the order of the columns of `predict_proba`."""
        return self.pipeline_.classes_

    @available_if(lambda self: hasattr(getattr(self, "pipeline_", self.__class__), "predict_proba"))
    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict class probabilities. This method exists only if the final model has it.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (n_samples, n_features)
            The features, with the same columns as in `fit`.

        Returns
        -------
        numpy.ndarray of shape (n_samples, n_classes)
            The probability of each class, in the order of `classes_`.
        """
        X = self._prepare_features(X)
        with use_default_sklearn_config():
            return self.pipeline_.predict_proba(X)
