"""The registry of search methods, by the names that experiments use."""

from botpot.exceptions import InputError, build_unknown_name_error
from botpot.search.method import Method
from botpot.search.methods import paper
from botpot.search.methods.bo_race import Race
from botpot.search.methods.population_training import PB2, PBT, PB2Mix
from botpot.settings import import_object

METHODS: dict[str, type[Method]] = {
    "tpot-base": paper.Evolution,
    "tpot-bo-s": paper.SingleBO,
    "tpot-bo-alt": paper.AlternatingBO,
    "tpot-bo-auto": paper.AdaptiveBO,
    "tpot-bo-top": paper.TopBO,
    "tpot-bo-race": Race,
    "tpot2": paper.TPOT2,
    "random": paper.RandomSearch,
    "pbt": PBT,
    "pb2": PB2,
    "pb2-mix": PB2Mix,
}


def find_method(name: str) -> type[Method]:
    """Return the built-in method `name`, or import a `Method` subclass from ``module:name``."""
    if name in METHODS:
        return METHODS[name]
    if ":" not in name:
        raise build_unknown_name_error("method", name, [*METHODS, "module:name"])
    method_class = import_object(name)
    if not (isinstance(method_class, type) and issubclass(method_class, Method)):
        raise InputError(f'"{name}" is not a subclass of botpot.search.method.Method')
    return method_class
