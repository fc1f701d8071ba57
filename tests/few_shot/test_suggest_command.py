"""`curlrun suggest`, and the round trip of its tables through `fit`."""

import io
import json
import re
import shlex
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import synthetic_data
from helpers import call_main
from PIL import Image
from synthetic_data import PROJECT_ROOT, generate_blobs, generate_intents, write_csv

import curlrun
from curlrun.few_shot import fine_tuning


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        synthetic_data.save_tiny_transformer()
        synthetic_data.save_tiny_dinov2()
    return {"text": str(directory / "bert"), "image": str(directory / "dino")}


@pytest.fixture
def use_tiny_models(tiny_models, monkeypatch):
    monkeypatch.setattr(fine_tuning, "select_default_model", lambda kind, *_: tiny_models[kind])


@pytest.fixture
def run_command(capsys):
    def capture_output(command):
        capsys.readouterr()
        call_main(*shlex.split(command))
        return capsys.readouterr().out

    return capture_output


def read_table(path):
    return pl.read_csv(path, infer_schema=False)


def fill_labels(path, key_column, get_label):
    table = read_table(path)
    table.with_columns(label=pl.Series(map(get_label, table[key_column]))).write_csv(path)


def get_printed_command(output):
    return re.search(r"python -m curlrun (fit .*)", output)[1]


@pytest.mark.usefixtures("use_tiny_models")
def test_labelling_guide_goes_from_texts_to_a_score_in_five_commands(run_command):
    texts, labels = generate_intents(3, 40)
    true_labels = dict(zip(texts, labels.tolist(), strict=True))
    write_csv("unlabelled.csv", [["id", "text"], *enumerate(texts)])
    write_csv("test.csv", [["text", "label"], *zip(*generate_intents(3, 20, seed=1), strict=True)])
    page = (PROJECT_ROOT / "docs/labelling.md").read_text()
    tutorial, _, _ = page.partition("\n## Checking labels")
    commands = re.findall(r"^curlrun (.*)", page, re.MULTILINE)
    assert len(re.findall(r"^curlrun ", tutorial, re.MULTILINE)) == 5
    for command in commands:
        output = run_command(command)
        if command.startswith("suggest unlabelled.csv"):
            fill_labels(command.split()[2], "text", true_labels.get)
        elif command.startswith("score"):
            assert re.search(r"[Aa]ccuracy", output)
    assert pl.concat(map(read_table, Path().glob("round*.csv")))["id"].n_unique() == 60
    assert read_table("suspects.csv").columns == ["label", "suggested_label", "confidence", "row_number", "id", "text"]
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, {})


@pytest.mark.usefixtures("use_tiny_models")
def test_suggest_accounts_for_every_row_and_keeps_the_cells(run_command):
    rows = [["t0w1", "a", "1"], ["T0W1", "", "2"], ["t1w1", "NA", "007"], ["Re: t1w1", "", "4"], ["", "", "5"]]
    write_csv("pool.csv", [["Text", "Topic", "id"], *rows, ["t2w2", "", "=1+1"]])
    output = run_command("suggest pool.csv next.csv --label topic")
    assert "2 rows that are labelled already" in output
    assert "1 duplicates" in output
    assert "1 rows with no item" in output
    assert "Wrote 2 of 2 candidates" in output
    assert read_table("next.csv").columns == ["topic", "Text", "id"]
    assert set(read_table("next.csv").rows()) == {(None, "t1w1", "007"), (None, "t2w2", "'=1+1")}


@pytest.mark.usefixtures("use_tiny_models")
def test_suggest_recognises_labelled_texts_that_the_csv_escaped(run_command):
    Path("pool.txt").write_text("".join(f"@t{index % 2}w{index // 2} t3w1\n" for index in range(8)))
    output = run_command("suggest pool.txt first.csv --count 6")
    fill_labels("first.csv", "text", lambda text: text[2:4])
    run_command(f"{get_printed_command(output)} --no-tune")
    run_command("suggest pool.txt next.jsonl --classifier classifier")
    assert len(Path("next.jsonl").read_text().splitlines()) == 2


@pytest.mark.usefixtures("use_tiny_models")
def test_suggest_writes_the_texts_of_a_directory(run_command):
    Path("notes").mkdir()
    Path("notes/a.txt").write_text("t0w1 t0w2")
    run_command("suggest notes next.jsonl")
    assert json.loads(Path("next.jsonl").read_text()) == {"label": None, "file": "a.txt", "text": "t0w1 t0w2"}


@pytest.mark.usefixtures("use_tiny_models")
@pytest.mark.parametrize("arguments", ["photos", "photos/list.csv --item photo"])
def test_suggest_writes_image_paths_that_fit_reads_from_another_directory(arguments, run_command):
    synthetic_data.write_image_groups(Path("photos"), 2, 4)
    Path("photos/0.png").write_text("damaged")
    paths = sorted(str(path.relative_to("photos")) for path in Path("photos").rglob("*.*"))
    write_csv("photos/list.csv", [["photo"], *zip(paths)])
    Path("rounds").mkdir()
    output = run_command(f"suggest {arguments} rounds/first.csv --count 6")
    assert "1 rows with an unreadable image" in output
    fill_labels("rounds/first.csv", read_table("rounds/first.csv").columns[1], lambda path: Path(path).parent.name)
    run_command(get_printed_command(output))
    assert "Wrote 2 of 2" in run_command(f"suggest {arguments} next.csv --classifier classifier")


@pytest.mark.usefixtures("use_tiny_models")
def test_suggest_keeps_the_images_of_a_parquet_table(run_command):
    content = io.BytesIO()
    Image.new("RGB", (8, 8), "red").save(content, "png")
    table = pl.DataFrame({"image": [{"bytes": content.getvalue(), "path": "a.png"}]})
    table.write_parquet("pool.parquet")
    with pytest.raises(SystemExit, match=r"must be a \.parquet file"):
        run_command("suggest pool.parquet next.csv --item image")
    run_command("suggest pool.parquet next.parquet --item image")
    assert pl.read_parquet("next.parquet").drop("label").equals(table)


def test_suggest_writes_row_indices_that_fit_reads_as_labels_of_an_array(run_command):
    x, y = generate_blobs([30, 30], noise_std=0.3)
    np.savez("pool.npz", x=x, id=np.arange(60))
    output = run_command("suggest pool.npz round1.csv --count 10")
    fill_labels("round1.csv", "row", lambda row: f"c{y[int(row)]}")
    run_command(get_printed_command(output))
    output = run_command("suggest pool.npz round2.csv --count 10 --pool-size 50 --classifier classifier")
    assert "10 rows beyond a random sample of 50" in output
    fill_labels("round2.csv", "row", lambda row: f"c{y[int(row)]}")
    run_command("fit pool.npz classifier --label round*.csv --unlabelled pool.npz --overwrite")
    classifier = curlrun.load_classifier("classifier")
    assert classifier.used_["labelled"] == 20
    assert classifier.predict(x).tolist() == [f"c{label}" for label in y]


@pytest.mark.parametrize(
    ("rows", "message"), [([["a", "4"]], "expected an index from 0 to 3"), ([["a", "1"], ["b", "1"]], "two values")]
)
def test_fit_rejects_an_invalid_table_of_row_labels(rows, message, run_command):
    np.save("pool.npy", np.eye(4))
    write_csv("labels.csv", [["label", "row"], *rows])
    with pytest.raises(SystemExit, match=message):
        run_command("fit pool.npy classifier --label labels.csv --unlabelled pool.npy")


def test_suggest_lists_mislabelled_rows_of_the_training_file(run_command):
    x, y = generate_blobs([15, 15], dim=8, noise_std=0.3)
    y[4] = 1
    np.savez("train.npz", x=x, label=np.array(["NA", "EU"])[y])
    run_command("fit train.npz classifier --missing-labels ''")
    assert "1 of 30 labels differ" in run_command("suggest train.npz suspects.csv --classifier classifier")
    assert read_table("suspects.csv").select("label", "suggested_label", "row").rows() == [("EU", "NA", "4")]


def test_suggest_serves_a_multi_label_classifier(run_command):
    rng = np.random.default_rng(0)
    indicators = rng.random((80, 3)) < 0.4
    x = indicators + 0.1 * rng.normal(size=(80, 3))
    cells = ["|".join(np.array(["a", "b", "c"])[row]) for row in indicators]
    wrong_row = cells.index("a|b")
    np.save("pool.npy", x)
    np.savez("train.npz", x=x[:60], label=[*cells[:wrong_row], "a", *cells[wrong_row + 1 : 60]])
    run_command("fit train.npz classifier --multi-label")
    run_command("suggest pool.npy next.csv --classifier classifier")
    assert sorted(map(int, read_table("next.csv")["row"])) == list(range(60, 80))
    run_command("suggest train.npz suspects.csv --classifier classifier")
    assert read_table("suspects.csv").drop("confidence").rows() == [("a", "a|b", str(wrong_row))]


def test_suggest_writes_only_a_header_if_no_label_is_suspect(run_command):
    x, y = generate_blobs([10, 10], dim=8, noise_std=0.1)
    np.savez("train.npz", x=x, label=y)
    run_command("suggest train.npz suspects.csv --mislabelled")
    assert read_table("suspects.csv").is_empty()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("labelled.csv labelled.csv --overwrite", "is an input file"),
        ("labelled.csv existing.csv", "add --overwrite"),
        ("labelled.csv next.csv", "add --mislabelled"),
        ("labelled.csv next.txt", "must end in .csv"),
        ("labelled.csv missing/next.csv", "Could not write"),
        ("existing.csv next.csv", "has no item"),
    ],
)
def test_suggest_rejects_invalid_input_and_writes_nothing(arguments, message, run_command):
    write_csv("labelled.csv", [["text", "label"], ["one", "a"]])
    write_csv("existing.csv", [["text"]])
    contents = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(SystemExit, match=message):
        run_command(f"suggest {arguments}")
    assert {path: path.read_bytes() for path in Path().iterdir()} == contents
