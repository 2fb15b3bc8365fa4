"""Generate the example datasets for jobs/ and the manual. Each has a known ground truth.

python jobs/examples/generate.py
"""

from pathlib import Path

import numpy as np
import pandas as pd


def generate_expression(rng, row_count=400):
    """Return 30 genes in six pathways, a to f. The target `ill` depends on a1, a2, d1 and d4."""
    names = [f"{pathway}{number}" for pathway in "abcdef" for number in range(1, 6)]
    genes = pd.DataFrame(rng.normal(size=(row_count, len(names))), columns=names)
    log_odds = 2 * genes.a1 - 1.5 * genes.a2 + 1.5 * genes.d1 + 2 * genes.d4
    return genes.assign(ill=np.where(log_odds + rng.logistic(size=row_count) > 0, "yes", "no"))


def generate_formula(rng, row_count=300):
    """Return two targets: `y` = 3ab + 2/c - 1 plus noise, and `inside`, whether a² + b² < 2."""
    frame = pd.DataFrame(rng.uniform(-2, 2, (row_count, 5)), columns=list("abcde"))
    frame["c"] = rng.uniform(0.3, 3, row_count)
    y = 3 * frame.a * frame.b + 2 / frame.c - 1 + rng.normal(0, 0.05, row_count)
    return frame.assign(y=y, inside=np.where(frame.a**2 + frame.b**2 < 2, "yes", "no"))


def generate_genotypes(rng, row_count=800):
    """Return 12 loci. Heterozygotes at the first three increase `trait`; no effect is additive."""
    names = [f"locus{number}" for number in range(1, 13)]
    loci = pd.DataFrame(rng.binomial(2, 0.5, (row_count, len(names))), columns=names)
    genetic_effect = (loci[names[:3]] == 1) @ [1.0, 0.8, 0.6]
    return loci.assign(trait=genetic_effect + rng.normal(0, 0.7, row_count))


def generate_houses(rng, row_count=400):
    """Return house sales. `price` depends on the area (5% missing), the town and the date."""
    unit_prices = {"Ashby": 2.1, "Brook": 3.0, "Carlton": 4.2}
    frame = pd.DataFrame({"id": range(row_count), "town": rng.choice(list(unit_prices), row_count)})
    area = rng.lognormal(4.6, 0.35, row_count).round()
    days = rng.integers(1500, size=row_count)
    return frame.assign(
        area=pd.Series(area, dtype="Int64").mask(rng.random(row_count) < 0.05),
        rooms=(area / 25 + rng.random(row_count)).astype(int),
        sold=pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"),
        price=(area * frame.town.map(unit_prices) * rng.lognormal(days / 7000, 0.08)).astype(int),
    )


def write_dataset(frame, name):
    frame.to_csv(Path(__file__).with_name(f"{name}.csv"), index=False, float_format="%.3f")


def main():
    write_dataset(generate_expression(np.random.default_rng(0)), "expression")
    write_dataset(generate_formula(np.random.default_rng(0)), "formula")
    write_dataset(generate_genotypes(np.random.default_rng(0)), "genotypes")
    write_dataset(generate_houses(np.random.default_rng(0)), "houses")
    new_houses = generate_houses(np.random.default_rng(1), row_count=5)
    write_dataset(new_houses.drop(columns="price"), "new-houses")


if __name__ == "__main__":
    main()
