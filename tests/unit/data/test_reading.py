"""Reading one dataset from many file formats and dialects, for training and for prediction."""

import bz2
import csv
import gzip
import io
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets.tests.test_openml import _monkey_patch_webbased_functions

from botpot.data import cells, limits
from botpot.data.dataset import Dataset
from botpot.data.formats import SourceFormat, infer_column_formats
from botpot.data.io import delimited
from botpot.data.io.prediction_input import PredictionInputReader
from botpot.data.io.sources import append_test_file, build_dataset, read_file, read_openml
from botpot.data.leakage import find_leaks
from botpot.data.options import ColumnRoles, FileOptions
from botpot.exceptions import InputError

RNG = np.random.default_rng(0)
HOUSES = pd.DataFrame(
    {
        "town": RNG.choice(["Zürich", "Köln, Altstadt", "Lyon"], 60),
        "area": RNG.uniform(10, 3000, 60).round(2),
        "rooms": RNG.integers(1, 6, 60),
        "sold": pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(0, 300, 60), "D"),
        "garden": RNG.random(60) < 0.5,
        "price": RNG.uniform(1, 900, 60).round(1),
    }
)
HOUSES.loc[3::11, "area"] = np.nan
EXPECTED_DATASET = Dataset.from_arrays(HOUSES.drop(columns="price"), HOUSES.price)


def format_csv(frame=HOUSES, lineterminator="\n", **options):
    # The csv module rejects a line terminator that contains the delimiter.
    csv_text = frame.to_csv(**{"index": False, "lineterminator": "\r\n"} | options)
    return csv_text.replace("\r\n", lineterminator)


def insert_csv_line(index, line):
    lines = format_csv().splitlines()
    lines.insert(index, line)
    return "\n".join(lines)


def format_csv_column(column, formatter, **options):
    """Return the CSV text of `HOUSES`, with `formatter` applied to the values of `column`."""
    return format_csv(
        HOUSES.assign(**{column: HOUSES[column].map(formatter, na_action="ignore")}), **options
    )


def build_workbook():
    with pd.ExcelWriter(buffer := io.BytesIO()) as writer:
        pd.DataFrame({"Read me": []}).to_excel(writer, sheet_name="notes", index=False)
        HOUSES.to_excel(writer, sheet_name="data", index=False, startrow=2)
        writer.sheets["data"]["A1"] = "Houses"
    return buffer.getvalue()


def build_zip_archive():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("t.csv", format_csv())
    return buffer.getvalue()


ARFF_TEXT = (
    "% Houses\n@relation houses\n@attribute town {Zürich,'Köln, Altstadt',Lyon}\n"
    "@attribute area real\n@attribute rooms integer\n@attribute sold date 'yyyy-MM-dd'\n"
    "@attribute garden {True,False}\n@attribute price numeric\n@data\n"
) + format_csv(header=False, na_rep="?", quotechar="'")

CONTENT_BY_FILE_NAME = {
    "clean.csv": format_csv(),
    "CAPITALS.CSV": format_csv(),
    "tabs.tsv": format_csv(sep="\t"),
    "tabs.txt": format_csv(sep="\t"),
    "bars.csv": format_csv(sep="|"),
    "german.csv": format_csv(sep=";", decimal=",", date_format="%d.%m.%Y"),
    "quoted-commas.csv": format_csv(decimal=","),
    "all-quoted.csv": format_csv(quoting=csv.QUOTE_ALL),
    "bom.csv": format_csv().encode("utf-8-sig"),
    "windows.csv": format_csv(lineterminator="\r\n").encode("cp1252"),
    "unicode.txt": format_csv(sep="\t", lineterminator="\r\n").encode("utf-16"),
    "mac.csv": format_csv(lineterminator="\r").replace("ü", "u\N{COMBINING DIAERESIS}"),
    "title.csv": "Houses sold, by price\n\n" + format_csv(),
    "padded-title.csv": "Houses,,,,,\nExported:,2024-12-01,,,,\n,,,,,\n" + format_csv(),
    "two-headers.csv": "Place,Size,,Sale,,\n" + format_csv(),
    "sep.csv": "sep=;\n" + format_csv(sep=";"),
    "empty-rows.csv": insert_csv_line(5, "\n  \n,,,,,") + "\n,,,,,\n\n",
    "joined.csv": insert_csv_line(30, format_csv().partition("\n")[0]),
    "totals.csv": format_csv() + "Total,1000,5,,,9000\n",
    "totals-and-footer.csv": format_csv() + "Total,1000,5,,,9000\n,,,,,\nSource: x,,,,,\n",
    "utc.csv": format_csv(date_format="%Y-%m-%d 00:00:00 UTC"),
    "noon.csv": format_csv(date_format="%Y-%m-%d 12:00 AM"),
    "footer.csv": format_csv() + "\nSource: the land registry\n",
    "trailing.csv": format_csv(lineterminator=",\n"),
    "trailing-rows.csv": format_csv(lineterminator=",\n").replace(",\n", "\n", 1),
    "index.csv": format_csv(index=True),
    "r.csv": format_csv(index=True, index_label=False, na_rep="NA"),
    "questions.csv": format_csv(na_rep="?"),
    "dashes.csv": format_csv(na_rep="-"),
    "spaces.csv": format_csv(sep="¦")
    .replace("Köln, Altstadt", '"Köln, Altstadt"')
    .replace("¦", ", "),
    "padded.csv": format_csv_column("town", " {}\N{NO-BREAK SPACE}".format),
    "thousands.csv": format_csv_column("area", "{:,.2f}".format),
    "units-row.csv": insert_csv_line(1, ",m²,-,,,-"),
    "money.csv": format_csv_column("price", "${:.2f}".format),
    "day-first.csv": format_csv(date_format="%d/%m/%Y"),
    "month-first.csv": format_csv(date_format="%m/%d/%y %I:%M %p"),
    "month-names.csv": format_csv(date_format="%b %d, %Y"),
    "zone.csv": format_csv(date_format="%Y-%m-%dT02:00:00+02:00"),
    "t.csv.gz": gzip.compress(format_csv().encode()),
    "t.tsv.bz2": bz2.compress(format_csv(sep="\t").encode()),
    "t.zip": build_zip_archive(),
    "t.parquet": HOUSES.to_parquet(),
    "t.xlsx": build_workbook(),
    "t.arff": ARFF_TEXT,
}


@pytest.fixture
def write_file(tmp_path):
    """Provide a function that writes text or bytes to a temporary file and returns its path."""

    def write_content(content, name="t.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_content


def read_dataset(path, target="price", options=None, **roles):
    source = read_file(path, FileOptions(**options or {}), target)
    return build_dataset(source, ColumnRoles(target=target, **roles))[0]


def read_prediction_input(path, dataset):
    blocks = PredictionInputReader(path, FileOptions(), dataset.schema, "price", ()).read_blocks()
    return pd.concat([X for X, _ in blocks], ignore_index=True)


@pytest.mark.parametrize("name", CONTENT_BY_FILE_NAME)
def test_every_file_format_yields_same_data_for_training_and_prediction(write_file, name):
    dataset = read_dataset(path := write_file(CONTENT_BY_FILE_NAME[name], name))
    pd.testing.assert_frame_equal(dataset.X, EXPECTED_DATASET.X, check_exact=True)
    assert np.array_equal(dataset.y, EXPECTED_DATASET.y)
    training_dataset = read_dataset(write_file(format_csv(), "training.csv"))
    prediction_input = read_prediction_input(path, training_dataset)
    pd.testing.assert_frame_equal(prediction_input, EXPECTED_DATASET.X, check_exact=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("label", ["Zürich", "café", "é", "£5", "20°C", "Ærø", "Crème brûlée"])
@pytest.mark.parametrize("row_count", [1, 300])
def test_encoding_is_detected_from_single_non_ascii_cell(write_file, encoding, label, row_count):
    text = "price,a\n" + "1,x\n" * row_count + f"2,{label}"
    source = read_file(write_file(text.encode(encoding)), FileOptions(), "price")
    assert source.frame.a.iloc[-1] == label


def test_undetectable_encoding_requires_explicit_option(write_file):
    path = write_file("price,a\n1,東京\n2,大阪、京都\n".encode("cp932"))
    with pytest.raises(InputError, match="give its encoding"):
        read_dataset(path)
    assert read_dataset(path, options={"encoding": "cp932"}).X.a.tolist() == ["東京", "大阪、京都"]


def test_utf8_after_ascii_first_block_is_decoded(write_file, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_SIZE", 9000)
    source = read_file(write_file("price,a\n" + "1,x\n" * 3000 + "2,é\n"), FileOptions(), "price")
    assert (source.frame.a.iloc[-1], source.notes) == ("é", ())


def test_control_character_is_accepted_as_delimiter(write_file):
    path = write_file(format_csv(sep="\x01"))
    assert read_dataset(path, options={"delimiter": "\x01"}).is_close_to(EXPECTED_DATASET)


def test_blocks_end_only_at_row_boundaries(write_file, monkeypatch):
    frame = pd.concat([HOUSES.assign(town=HOUSES.town + '\n"x"')] * 20)
    single_block_dataset = read_dataset(path := write_file(format_csv(frame)))
    monkeypatch.setattr(delimited, "BLOCK_SIZE", 9000)
    reader = PredictionInputReader(path, FileOptions(), single_block_dataset.schema, "price", ())
    assert len(list(reader.read_blocks())) > 3
    assert read_dataset(path).is_close_to(single_block_dataset)


@pytest.mark.parametrize("cell", ['he said, "yes"', "first\n,\nlast"])
@pytest.mark.parametrize("separator", [",", ", "])
def test_quoted_cell_is_unchanged_and_only_delimiter_rows_are_skipped(write_file, cell, separator):
    rows = ["price,a", "1,{}", ",", "NA,NA", '"",""', "2,x", ""]
    quoted_cell = '"' + cell.replace('"', '""') + '"'
    text = "\n".join(rows).replace(",", separator).format(quoted_cell)
    source = read_file(write_file(text), FileOptions(), "price")
    assert source.frame.a.fillna("missing").tolist() == [cell, "missing", "missing", "x"]
    assert source.notes == ("skipped 1 empty row(s)",)


def test_headerless_columns_are_named_by_index(write_file):
    column_order = ["town", "price", "area", "rooms", "sold", "garden"]
    dataset = read_dataset(path := write_file(format_csv(HOUSES[column_order], header=False)), "1")
    assert dataset.X.set_axis(EXPECTED_DATASET.X.columns, axis=1).equals(EXPECTED_DATASET.X)
    assert dataset.is_close_to(read_dataset(path, "-5"))
    trailing_commas = format_csv(HOUSES[column_order], header=False, lineterminator=",\n")
    assert dataset.is_close_to(read_dataset(write_file(trailing_commas, "u.csv"), "-5"))
    without_target = write_file(format_csv(HOUSES.drop(columns="price"), header=False), "new.csv")
    reader = PredictionInputReader(without_target, FileOptions(), dataset.schema, "1", ())
    [(X, _)] = reader.read_blocks()
    assert X.equals(dataset.X)
    with pytest.raises(InputError, match=r'no column "price" in t.csv, which has no header'):
        read_dataset(path)


def test_prediction_columns_are_matched_by_name_ignoring_order_and_case(write_file):
    dataset = read_dataset(write_file(format_csv()))
    reordered = HOUSES.iloc[:, ::-1].rename(columns=str.upper)
    reordered_file = write_file(format_csv(reordered.assign(extra=1)))
    assert read_prediction_input(reordered_file, dataset).equals(dataset.X)
    with pytest.raises(InputError, match=r'no column "rooms" in t.csv'):
        read_prediction_input(write_file(format_csv(HOUSES.drop(columns="rooms"))), dataset)
    with pytest.raises(InputError, match='"area" should hold numbers, but has "big" in row 1'):
        read_prediction_input(write_file(format_csv(HOUSES.assign(area="big"))), dataset)


def test_single_prediction_row_uses_date_order_of_training_data(write_file):
    path = write_file("town,area,rooms,sold,garden\nLyon,5,1,02/03/2024,true\n", "one.csv")
    datasets = [
        read_dataset(write_file(CONTENT_BY_FILE_NAME[name]))
        for name in ("day-first.csv", "month-first.csv")
    ]
    months = [read_prediction_input(path, dataset).sold[0].month for dataset in datasets]
    assert months == [3, 2]
    with pytest.raises(InputError, match="give dates as day-first or month-first"):
        read_prediction_input(path, read_dataset(write_file(format_csv())))


@pytest.mark.parametrize(
    ("content", "option_name", "options", "expected"),
    [
        (
            'a,price\n"1,250",1\n"2,500",2\n',
            "decimal",
            {"decimal": ","},
            1.25,
        ),
        ("a;price\n1.250;1\n980;2\n", "decimal", {"decimal": ","}, 1250),
        (
            "a,price\n01/02/2024,1\n03/04/2024,2\n",
            "dates",
            {"dates": "day-first"},
            pd.Timestamp("2024-02-01", tz="UTC"),
        ),
    ],
)
def test_ambiguous_column_format_requires_explicit_option(
    write_file, content, option_name, options, expected
):
    with pytest.raises(InputError, match=f'column "a" has .* give {option_name} as'):
        read_dataset(write_file(content))
    assert read_dataset(write_file(content), options=options).X.a[0] == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "it is empty"),
        ("t.csv", "a,price\n", "it has no rows"),
        ("t.csv", "a,price\n1,2\n", "too few rows"),
        ("t.csv", "a,price\n1,x\n2,x\n", 'only one class, "x"'),
        ("t.csv", "a,price\n1,2.5\n2,2.5\n", "is 2.5 in every row"),
        ("t.csv", "price\n1\n2\n", "no feature column"),
        ("t.csv", "a,prise\n1,2\n3,4\n", 'did you mean "prise"'),
        ("t.csv", "price,price\n1,2\n3,4\n", 'more than one column named "price"'),
        (
            "t.csv",
            insert_csv_line(9, "Lyon,1,2,2024-01-01,True,3,4"),
            "has 7 cell.*, expected 6",
        ),
        ("t.csv", format_csv()[:-20], "expected 6"),
        ("t.csv", 'price,a\n1,b\n2,"c\n3,d\n4,e\n', "a quote is never closed"),
        ("t.csv", insert_csv_line(9, "Lyon,1,2,2024-01-01,True,ask"), 'such as "ask" in row 9'),
        ("t.csv", "price,a\n" + '1,x\n2,"big\n3,y\n' * 2, "a quote is never closed"),
        ("t.csv", format_csv() + format_csv(sep=";", header=False).replace(",", ""), "has 1 cell"),
        ("t.csv", bytes(range(256)) * 9, "not text"),
        ("t.csv", gzip.compress(format_csv().encode()), "not text"),
        ("t.csv", HOUSES.to_parquet(), "not text"),
        ("t.csv.gz", gzip.compress(format_csv().encode())[:-40], "cannot read"),
        ("t.xlsx", format_csv(), "cannot read"),
        ("t.parquet", format_csv(), "cannot read"),
    ],
)
def test_invalid_file_raises_single_line_error(write_file, name, content, message):
    with pytest.raises(InputError, match=message) as error_info:
        read_dataset(write_file(content, name))
    assert "\n" not in str(error_info.value)


def test_dropped_and_corrected_data_is_reported_in_notes(write_file):
    frame = HOUSES.assign(id=range(60), ref=[f"r{n}" for n in range(60)], unit="m2", no_values=None)
    frame = frame.assign(floor=[np.inf, *range(59)], level=["about 3", *range(59)])
    frame.loc[5, "price"], frame.loc[6, "town"] = np.nan, "LYON"
    dataset = read_dataset(write_file(format_csv(frame).replace("garden", "rooms", 1)))
    expected_reasons = {
        "id": "as identifiers",
        "ref": "as identifiers",
        "unit": "constant",
        "no_values": "empty",
    }
    assert dataset.schema.unused == expected_reasons
    assert list(dataset.X) == ["town", "area", "rooms", "sold", "rooms.1", "floor", "level"]
    notes = " ".join(dataset.notes)
    for fragment in (
        "left out 1 of 60 rows",
        '"about 3" in row 1',
        "1 infinite",
        '"LYON"',
        "rooms.1",
    ):
        assert fragment in notes
    declared_types = {"id": "number", "rooms": "category"}
    column_types = read_dataset(write_file(format_csv(frame)), types=declared_types).schema.kinds
    assert (column_types["id"], column_types["rooms"]) == ("number", "category")


def test_none_is_label_in_text_target_and_missing_in_numeric_target(write_file):
    path = write_file("pain,dose\nNone,1\nMild,None\n,3\nNA,4\n")
    assert read_dataset(path, "pain").y.tolist() == ["None", "Mild"]
    assert read_dataset(path, "dose").y.tolist() == [1, 3, 4]


@given(st.floats(-1e12, 1e12).map(lambda x: round(x, 4)), st.sampled_from([",.", ".,", " ,", "'."]))
def test_number_is_parsed_with_any_thousands_and_decimal_separators(value, separators):
    formatted = pd.Series([f"{value:,.4f}".translate(str.maketrans(",.", separators))], dtype="str")
    [column_format] = infer_column_formats(
        formatted.to_frame("a"), SourceFormat(delimiter=";"), {}
    ).values()
    assert column_format.decimal == separators[1]
    assert cells.parse_numbers(formatted, column_format.decimal)[0] == value


@pytest.mark.parametrize(
    ("training_text", "prediction_text", "expected"),
    [
        ("a;price\n1,5;1\n2;2\n", "a;price\n1,250;1\n", [[1.25]]),
        ("a;price\n1,5;1\n2;2\n", "a\n1,5\n2,5\n3,25\n", [[1.5], [2.5], [3.25]]),
        ('a,price\n"1,137",1.5\n2,2\n', 'a,price\n"1,250",1\n', [[1250]]),
        ("2021,2022,price\n1,2,3\n4,5,6\n", "2022,2021\n7,8\n", [[8, 7]]),
        ("a,b,price\n1,2,3\n4,5,6\n", "a,b\nNA,NA\n,\n1,2\n", [[-1, -1], [1, 2]]),
        ("a,price\nTotal,1\nx,2\nx,3\n", "a,b\nx,1\nx,1\nTotal,1\n", [["x"], ["x"], ["Total"]]),
        (
            format_csv(HOUSES[["price"]].assign(a=HOUSES.index.map("{} kg".format))),
            "a\n5 kg\n6\n",
            [[5], [6]],
        ),
    ],
)
def test_small_prediction_file_is_parsed_with_training_schema(
    write_file, training_text, prediction_text, expected
):
    dataset = read_dataset(write_file(training_text))
    assert (
        read_prediction_input(write_file(prediction_text), dataset).fillna(-1).to_numpy().tolist()
        == expected
    )


def test_single_decimal_comma_in_long_column_is_detected(write_file):
    rows = ["a;price", "7;1", "1,5;2", *(f"{n};{n}" for n in range(3000))]
    assert read_dataset(write_file("\n".join(rows))).X.a[1] == 1.5


def test_excel_and_parquet_preserve_numeric_values(write_file):
    frame = pd.DataFrame({"a": [1.125, 2.375], "b": ["1,5", "2,5"], "price": [1.5, 2.5]})
    frame.to_excel(path := write_file("", "t.xlsx"), index=False)
    assert read_dataset(path).X.to_numpy().tolist() == [[1.125, 1.5], [2.375, 2.5]]
    frame = frame.assign(price=[Decimal("1.5"), Decimal("2.5")], b=pd.to_timedelta([1, 2], "min"))
    dataset = read_dataset(write_file(frame.assign(tags=[["x"], []]).to_parquet(), "t.parquet"))
    assert (dataset.y.tolist(), dataset.X.b.tolist()) == ([1.5, 2.5], [60, 120])


def test_workbook_title_units_empty_row_and_total_are_skipped(write_file):
    rows = [["Houses", "", ""], ["a", "b", "price"], ["kg", "m", "EUR"]]
    rows += [[n, n * n, n + 0.5] for n in range(8)]
    rows += [["", "", ""], [8, "NA", 8.5], ["Total", 140, 40.5]]
    pd.DataFrame(rows).to_excel(path := write_file("", "t.xlsx"), index=False, header=False)
    dataset = read_dataset(path)
    assert dataset.X.a.tolist() == list(range(9))
    assert dataset.X.b.isna().tolist() == [False] * 8 + [True]
    assert sum(note.startswith("skipped") for note in dataset.notes) == 4


def test_holdout_file_is_read_with_training_schema_and_appended(write_file):
    dataset, roles = read_dataset(write_file(format_csv(HOUSES[:40]))), ColumnRoles(target="price")
    test_file = write_file(format_csv(HOUSES[40:].iloc[:, ::-1], sep=";", decimal=","), "test.csv")
    combined = append_test_file(dataset, test_file, FileOptions(), roles)
    assert combined.X.equals(EXPECTED_DATASET.X)
    assert (combined.y.tolist(), combined.test_row_count) == ([*HOUSES.price], 20)
    overlapping = append_test_file(dataset, write_file(format_csv()), FileOptions(), roles)
    assert "also training rows" in overlapping.notes[-1]


@pytest.mark.parametrize(
    ("role", "column", "message"),
    [("groups", "town", "are in training groups"), ("order_by", "sold", "precede the last")],
)
def test_holdout_file_overlap_with_training_data_is_reported(write_file, role, column, message):
    roles = {role: column, "drop": (column,)}
    dataset = read_dataset(write_file(format_csv(HOUSES[:40])), **roles)

    def get_notes(frame):
        path, column_roles = write_file(format_csv(frame)), ColumnRoles(target="price", **roles)
        return " ".join(append_test_file(dataset, path, FileOptions(), column_roles).notes)

    assert message in get_notes(HOUSES[40:])
    assert message not in get_notes(HOUSES[40:].drop(columns=column))


def test_group_and_weight_columns_are_not_features(write_file):
    dataset = read_dataset(write_file(format_csv()), groups="town", weights="rooms")
    assert list(dataset.X) == ["area", "sold", "garden"]
    assert dataset.weights == pytest.approx(HOUSES.rooms / HOUSES.rooms.mean())
    assert pd.factorize(dataset.groups)[0].tolist() == HOUSES.town.factorize()[0].tolist()
    ordered_dataset = read_dataset(write_file(format_csv()), order_by="sold")
    assert np.argsort(ordered_dataset.order)[0] == HOUSES.sold.argmin()
    for roles in ({"weights": "area"}, {"groups": "area"}, {"order_by": "area"}):
        with pytest.raises(InputError, match='column "area"'):
            read_dataset(write_file(format_csv()), **roles)


@pytest.mark.parametrize("name", ["clean.csv", "t.csv.gz", "t.parquet", "t.xlsx", "t.arff"])
def test_dataset_over_cell_limit_is_rejected(write_file, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_CELLS", 100)
    with pytest.raises(InputError, match="cells, and the limit is 100"):
        read_dataset(write_file(CONTENT_BY_FILE_NAME[name], name))


def test_openml_dataset_uses_its_default_target(monkeypatch, tmp_path):
    monkeypatch.setenv("SCIKIT_LEARN_DATA", str(tmp_path))
    _monkey_patch_webbased_functions(monkeypatch, 61, gzip_response=True)
    dataset, roles = build_dataset(read_openml(61), ColumnRoles())
    assert (roles.target, dataset.task, dataset.X.shape) == ("class", "classification", (150, 4))


def test_leaking_columns_are_reported_but_predictive_columns_are_not():
    def describe_leaks(y, **extra_columns):
        dataset = Dataset.from_arrays(X.assign(**extra_columns), y)
        return " ".join(find_leaks(dataset, np.arange(500)))

    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(500, 3)), columns=["fare", "b", "c"])
    tip = 0.3 * X.fare + 0.5 * X.b + rng.normal(0, 0.2, 500)
    paid = tip > 0
    assert describe_leaks(tip) == describe_leaks(paid) == ""
    assert describe_leaks(np.sort(paid), kind=rng.integers(3, size=500)) == ""
    assert '"cents" alone' in describe_leaks(tip, cents=np.exp(tip))
    assert '"total" - "fare"' in describe_leaks(tip, total=tip + X.fare)
    assert '"why" alone' in describe_leaks(
        paid, why=np.where(paid, "ok", rng.choice(["late", "lost"], 500))
    )
