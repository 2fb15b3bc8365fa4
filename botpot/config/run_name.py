"""The identifier of a run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RunName:
    """The identifier of a run within an experiment. It prints as ``dataset/method/seed-N``.

    Attributes
    ----------
    dataset
        The name of the dataset.
    method
        The label of the method.
    seed
        The random seed of the search.
    """

    dataset: str
    method: str
    seed: int

    def __str__(self) -> str:
        return f"{self.dataset}/{self.method}/seed-{self.seed}"
