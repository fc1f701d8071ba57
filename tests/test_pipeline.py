import json
from pathlib import Path

import numpy as np
import pytest
import synthetic_data
import torch

import curlrun
from curlrun import CurlrunError, pipeline
from curlrun.cli.config import CONFIG_DIRECTORY
from curlrun.objectives.block import BlockLoss
from curlrun.objectives.word2vec import RowSGD

RECIPES = sorted(path.stem for path in (CONFIG_DIRECTORY / "experiment").glob("*.yaml"))
IMAGE_RECIPES = [name for name in RECIPES if name.startswith(("cifar", "rotation", "augmentation"))]
LARGE_RECIPES = [name for name in IMAGE_RECIPES if "_cpu" not in name]
SMALL_RECIPES = [
    *(name for name in IMAGE_RECIPES if "_cpu" in name),
    *(name for name in RECIPES if name.startswith(("wiki", "imdb", "gaussian"))),
]
SHORT_SCHEDULE = ("train.auto.least=20", "train.auto.most=20", "eval.probes=0")


def test_run_learns_digits_and_is_determined_by_seed():
    results, repeated_results, reseeded_results = (
        curlrun.run("device=cpu", "train.steps=150", "eval.baselines=false", f"seed={seed}") for seed in (0, 0, 1)
    )
    assert repeated_results["metrics"] == results["metrics"]
    assert repeated_results["theory"] == results["theory"]
    assert reseeded_results["metrics"] != results["metrics"]
    assert results["metrics"]["top-1"]["mu-5"] > 90
    assert results["theory"]["l_sup_mu"] < results["theory"]["bound"] < 0.2
    assert json.loads(Path(results.pop("folder"), "results.json").read_text()) == results
    assert results["format"] == 1


def test_probes_do_not_affect_training(run):
    assert run("eval.probes=3")["metrics"] == run()["metrics"]


@pytest.mark.parametrize("name", LARGE_RECIPES)
def test_large_recipe_trains_with_finite_loss(run, name, monkeypatch):
    """Evaluation is slow with a large network, and the small recipes cover it."""
    monkeypatch.setattr(pipeline, "evaluate_encoder", lambda *_: ({"metrics": {}}, []))
    results = run(f"+experiment={name}", "train.steps=2", "train.batch_size=24")
    assert results["config"]["name"] == name
    assert np.isfinite(results["curves"]["training"][-1]["loss"])


@pytest.mark.parametrize("name", SMALL_RECIPES)
def test_small_recipe_scores_above_chance(run, name):
    """The synthetic classes are separable after two steps. Misaligned labels would give a binary accuracy near 50."""
    results = run(f"+experiment={name}", "train.steps=2", "train.batch_size=132")
    assert results["config"]["name"] == name
    assert np.isfinite(results["curves"]["training"][-1]["loss"])
    binary_task = "top-1" if name.startswith("imdb") else "avg-2"
    assert 65 < results["metrics"][binary_task]["mu"] <= 100


@pytest.mark.parametrize(
    "overrides", [["encoder=lstm"], ["objective=quickthoughts"], ["objective=hinge", "objective.k=2"]]
)
def test_text_run_learns_with_full_evaluation(overrides):
    training_overrides = "encoder.hidden=16", "train.steps=25", "train.batch_size=120", "train.lr=0.02"
    results = curlrun.run("+experiment=imdb", *training_overrides, "eval.probes=2", *overrides)
    curve = results["curves"]["training"]
    assert curve[-1]["loss"] < curve[0]["loss"]
    assert results["baselines"]["TF-IDF"]["metrics"]["top-1"]["mu"] > 90


def test_contrastive_training_is_independent_of_labels(run):
    def train_word_vectors(labels):
        synthetic_data.write_csv(
            "t.csv", [header, *([*row[:2], label] for row, label in zip(rows, labels, strict=True))]
        )
        columns = "dataset.item=message", "dataset.group=ticket", "dataset.label=topic"
        results = run("+experiment=table", "dataset.path=t.csv", *columns)
        return curlrun.load(results["folder"]).words().vectors

    header, *rows = synthetic_data.generate_ticket_rows()
    labels = [row[2] for row in rows]
    shuffled_labels = np.random.default_rng(0).permutation(labels)
    assert np.array_equal(train_word_vectors(labels), train_word_vectors(shuffled_labels))


def test_run_stops_on_collapse(run):
    overrides = "train.steps=500", "objective.temperature=null", "train.optimizer=sgd", "train.weight_decay=50"
    with pytest.raises(CurlrunError, match=r"collapsed by step \d\d:.*train\.lr"):
        run(*overrides, folder="run")
    assert json.loads(Path("run/status.json").read_text())["state"] == "failed"
    assert "collapsed" in Path("run/run.log").read_text()


def test_run_stops_on_non_finite_loss(run):
    with pytest.raises(CurlrunError, match=r"loss became (nan|inf) by step 5\."):
        run("train.steps=500", "objective.temperature=null", "train.optimizer=sgd", "train.lr=1e12")


def test_training_memory_error_names_batch_size(run, monkeypatch):
    def raise_memory_error(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate…")

    monkeypatch.setattr(BlockLoss, "forward", raise_memory_error)
    with pytest.raises(CurlrunError, match=r"lower train\.batch_size"):
        run()


def test_certificate_memory_error_names_eval_theory(run, monkeypatch):
    monkeypatch.setattr("curlrun.experiment.evaluation.certify_run", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(CurlrunError, match=r"out of memory.*eval\.theory=false"):
        run("eval.theory=true")


def test_run_directory_is_not_reused(run):
    assert run()["folder"] != run()["folder"]
    results = run(folder="run")
    with pytest.raises(CurlrunError, match="already holds a run"):
        run("seed=1", folder="run")
    assert curlrun.run("resume=run")["metrics"] == results["metrics"]


def test_run_reports_gen_m_for_bounded_linear_encoder(run):
    dataset_overrides = "dataset.blocks=30", "dataset.rho=[5,1,1]", "dataset.classes=3"
    theory = run("+experiment=gaussian", "encoder.max_norm=2", *dataset_overrides, "eval.theory=true")["theory"]
    assert theory["generalisation"]["tuples"] == 45
    assert theory["generalisation"]["gen_m_vacuous"]
    assert theory["tau"] == pytest.approx(27 / 49, abs=0.02)
    assert "(vacuous)" in next(Path().rglob("run.html")).read_text()


@pytest.mark.parametrize(
    "overrides",
    [
        "+experiment=images dataset.path=photos",
        "+experiment=table dataset.path=photos.csv dataset.item=file dataset.group=product",
        "+experiment=texts dataset.path=articles",
        "+experiment=vectors dataset.path=v.npz",
    ],
)
def test_user_data_recipe_learns_with_defaults(overrides):
    image_paths = sorted(synthetic_data.write_image_groups(Path("photos")).rglob("*.png"))
    rows = [[str(path).replace("/", "\\"), path.parent.name] for path in image_paths]
    synthetic_data.write_csv("photos.csv", [["file", "product"], *rows])
    synthetic_data.write_articles(Path("articles"), line_count=60)
    np.savez("v.npz", *synthetic_data.generate_blobs([20] * 10, 8, 0.2))
    results = curlrun.run(*overrides.split(), *SHORT_SCHEDULE)
    assert results["metrics"]["top-1"]["mu"] > 85
    assert results["unseen_classes"]["avg-2"]["mu"] > 70
    assert results["metrics"]["top-1"]["knn"] > 70
    assert results["scores"]["recall@5"] > 70


def test_pairs_recipe_learns_with_defaults():
    synthetic_data.write_csv("pairs.csv", [["a", "b"], *([f"n{n} of it", f"it was n{n}"] for n in range(100))])
    results = curlrun.run(
        "+experiment=pairs", "dataset.path=pairs.csv", "dataset.item=a", "dataset.other=b", *SHORT_SCHEDULE
    )
    assert results["metrics"] == {}
    assert results["scores"]["recall@1"] > 50
    assert results["theory"]["generalisation"]["l_un_held_out"] < 1


def test_ungrouped_images_train_by_augmentation(run):
    directory = synthetic_data.write_image_groups(Path("photos"), 1, 30) / "product 0"
    with pytest.raises(CurlrunError, match="No group has two"):
        run("+experiment=images", f"dataset.path={directory}")
    results = run(
        "+experiment=images_ungrouped", f"dataset.path={directory}", "eval.theory=true", "eval.baselines=true"
    )
    assert results["training"]["draws"] == "copies"
    assert curlrun.load(results["folder"]).embed(directory / "0.png").shape[0] == 1


def test_word2vec_rate_limit_prevents_divergence(run, monkeypatch):
    objective_overrides = "objective.window=10", "objective.negatives=40", "objective.subsample=0"
    overrides = "+experiment=word2vec", f"dataset.path={synthetic_data.write_articles(Path('text'))}", "train.steps=60"
    losses = [point["loss"] for point in run(*overrides, *objective_overrides)["curves"]["training"]]
    assert losses[-1] < losses[0] / 2
    # Scale the limit by the ratio of this run's pairs per word (11 × 41) to the default's (36).
    monkeypatch.setattr(RowSGD, "MAX_TOTAL_RATE", 3.6 * 11 * 41 / 36)
    with pytest.raises(CurlrunError, match="The loss became nan"):
        run(*overrides, *objective_overrides)


def test_cbow_rate_limit_prevents_divergence(run):
    settings = "objective.model=cbow objective.window=10 objective.negatives=40 objective.subsample=0 train.lr=0.2"
    path = synthetic_data.write_articles(Path("text"))
    results = run("+experiment=word2vec", f"dataset.path={path}", "train.steps=60", *settings.split())
    losses = [point["loss"] for point in results["curves"]["training"]]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("model", ["skipgram", "cbow"])
def test_word2vec_clusters_words_by_topic(run, model):
    ratings = "".join(f"t{topic}w0\tt{topic}w1\t9\nt{topic}w0\tt{topic + 1}w1\t1\n" for topic in range(8))
    Path("rated.tsv").write_text(ratings + "unknown\tthe\t5\n")
    Path("analogies.txt").write_text(": topics\nt0w0 t0w1 t1w0 t1w1\nno such four words\n")
    results = run(
        "+experiment=word2vec",
        f"dataset.path={synthetic_data.write_articles(Path('text'))}",
        "eval.similarity=rated.tsv",
        "eval.analogies=analogies.txt",
        "objective.subsample=0",
        "encoder.word_dim=16",
        "train.steps=150",
        "train.batch_size=1024",
        f"objective.model={model}",
    )
    assert results["scores"]["rated Spearman"] > 0.8
    assert results["scores"]["analogies coverage (%)"] == 50
    assert results["scores"]["rated coverage (%)"] == pytest.approx(100 * 16 / 17)
    vectors_path = Path(results["folder"], "vectors.txt")
    assert all(word.startswith("t3") for word, _ in curlrun.load_words(vectors_path).nearest("t3w0", 3))
    downstream_results = run("+experiment=wiki3029_cpu", f"encoder.vectors={vectors_path}", "train.steps=0")
    assert downstream_results["metrics"]["top-1"]["mu"] > 80
