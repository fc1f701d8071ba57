"""Four properties of every reader: noise scores chance, every item is counted, representation is irrelevant,
and duplicates never cross the split.
"""

import io
import json
import re
from pathlib import Path

import layouts
import numpy as np
import pytest
import synthetic_data
import yaml
from helpers import call_main
from layouts import LAYOUT_KINDS, TABLE_WRITERS, create_random_items, write_layout
from PIL import Image

import curlrun
from curlrun.cli.config import compose_config
from curlrun.data.dataset import ExclusionReason
from curlrun.experiment import metrics
from curlrun.experiment.components import load_dataset

EVERY_LAYOUT = pytest.mark.parametrize("layout", LAYOUT_KINDS, ids=lambda layout: layout.__name__)
GROUP_SIZE_DISTRIBUTIONS = {
    "even": lambda rng: np.full(20, 12),
    "uneven": lambda rng: rng.choice([2, 3, 4, 6, 14, 30], 30),
    "heavy-tailed": lambda rng: np.append([60, 32, 31], rng.zipf(1.7, 25).clip(1, 40)),
}


def select_metrics(results):
    return {key: results.get(key) for key in ("metrics", "unseen_classes", "scores")}


def flatten_metrics(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix: tree}
    return {
        name: value
        for key, subtree in tree.items()
        for name, value in flatten_metrics(subtree, f"{prefix}/{key}").items()
    }


def create_duplicate(item, rng):
    """Return another form of `item` that an encoder cannot distinguish from it."""
    if isinstance(item, str):
        return [item.upper(), item.replace(" ", "  ", 1)][rng.integers(2)]
    if item.ndim == 1:
        return item.astype(np.float64)
    if rng.integers(2):
        return np.asarray(Image.fromarray(item).resize((33, 33), Image.Resampling.BILINEAR))
    Image.fromarray(item).save(file := io.BytesIO(), "JPEG", quality=60)
    return np.asarray(Image.open(file))


def test_layouts_cover_every_reader_and_format():
    from curlrun.data.tables import TABLE_READERS

    reader_names = [
        file.stem
        for file in (synthetic_data.PROJECT_ROOT / "conf/dataset").glob("*.yaml")
        if yaml.safe_load(file.read_text()).get("path") == "???"
    ]
    assert {*reader_names} <= {layout.__name__.removeprefix("write_") for layout in LAYOUT_KINDS}
    suffixes = [Path(name.removesuffix(".gz")).suffix or ".parquet" for name in TABLE_WRITERS]
    assert {TABLE_READERS[suffix] for suffix in suffixes} == {*TABLE_READERS.values()}


@pytest.mark.parametrize("sizes", GROUP_SIZE_DISTRIBUTIONS)
def test_evaluate_scores_chance_on_noise(sizes):
    """A classifier that ignores its input has the same accuracy on shuffled labels."""
    actual = []
    shuffled = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        counts = GROUP_SIZE_DISTRIBUTIONS[sizes](rng)
        y, test_y = (
            np.repeat(np.arange(len(counts)), part_sizes)
            for part_sizes in (counts - counts // 2, counts // 2 * (counts > 3))
        )
        x, test_x = (rng.normal(size=(len(part_sizes), 8)) for part_sizes in (y, test_y))
        actual.append(flatten_metrics(curlrun.evaluate(x, y, test_x, test_y, ways=(2, 3), shots=2, draws=4, tasks=60)))
        shuffled.append(
            flatten_metrics(curlrun.evaluate(x, y, test_x, rng.permutation(test_y), ways=(), shots=2, draws=4))
        )
    for name in (name for name in actual[0] if not name.endswith("ci95")):
        chance = [100 / int(name[5])] * 40 if "avg" in name else [table[name] for table in shuffled]
        excess = np.array([table[name] for table in actual]) - chance
        assert abs(excess.mean()) < 3.5 * excess.std() / 40**0.5, name


@EVERY_LAYOUT
@pytest.mark.parametrize("has_duplicates", [False, True])
def test_run_scores_chance_on_noise(run, layout, has_duplicates, monkeypatch):
    def record_chance(x, group, ks):
        other_counts = np.bincount(group)[group] - 1
        chances.append(100 * other_counts[other_counts > 0].mean() / (len(group) - 1))
        return recall(x, group, ks)

    excess = {}
    chances = []
    recall = metrics.compute_recall
    monkeypatch.setattr(metrics, "compute_recall", record_chance)
    for seed, sizes in enumerate([*GROUP_SIZE_DISTRIBUTIONS.values()] * 2):
        rng = np.random.default_rng(seed)
        counts = sizes(rng)
        groups = np.repeat(np.arange(len(counts)), counts).tolist()
        items = create_random_items(LAYOUT_KINDS[layout], len(groups), rng)
        if has_duplicates:
            items = items + [create_duplicate(item, rng) for item in items]
            groups = groups * 2
        results = run(*write_layout(layout, items, groups), "eval.baselines=true", "eval.shots=1")
        for name, value in flatten_metrics(
            {key: results.get(key) for key in ("metrics", "unseen_classes", "baselines")}
        ).items():
            if "/avg-" in name and not name.endswith("ci95"):
                excess.setdefault(name.rpartition("/")[2], []).append(value - 100 / int(name.split("/avg-")[1][0]))
        excess.setdefault("recall", []).append(results["scores"]["recall@1"] - chances[-1])
    assert all(abs(np.mean(values)) < 4 for values in excess.values()), {k: np.mean(v) for k, v in excess.items()}


@EVERY_LAYOUT
@pytest.mark.parametrize("split", ["test", "val"])
def test_run_counts_every_item(run, layout, split):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(24), rng.choice([2, 4, 12, 20], 24)).tolist()
    items = create_random_items(LAYOUT_KINDS[layout], len(groups) - 10, rng)
    items += [create_duplicate(item, rng) for item in items[5::7][:10]]
    summary = run(*write_layout(layout, items, groups), f"eval.split={split}")["data"]
    used_count = summary["training_items"] + summary["held_out_items"] + summary.get("evaluation_only_items", 0)
    assert used_count + sum(summary["left_out"].values()) == len(items)


@pytest.mark.parametrize("name", TABLE_WRITERS)
def test_table_rows_are_all_counted_and_embedded(run, name, capsys):
    items = create_random_items("text", 60, np.random.default_rng(0))
    groups = [*"abcd"] * 15
    for row, cells in {
        3: ["", ""],
        9: ["item", "group"],
        20: ["", "a"],
        31: ["w1 w2", ""],
        40: ["w3 " * 300, "b"],
    }.items():
        items[row], groups[row] = cells
    arguments = write_layout(layouts.write_table, items, groups, name=name)
    summary = run(*arguments, folder="run")["data"]
    assert summary["training_items"] + summary["held_out_items"] + sum(summary["left_out"].values()) == 60
    assert "1 text is truncated" in capsys.readouterr().out
    assert summary["unread"]["cut_tokens"] == 44
    call_main("embed", "run", f"data0/{name}", "out.npy")
    np.testing.assert_allclose(np.load("out.npy"), curlrun.load("run").embed(items), atol=1e-5)
    output = capsys.readouterr().out
    assert "1 text is truncated" in output
    assert "unknown" in output


def create_learnable_items(kind, rng):
    groups = np.repeat(np.arange(10), rng.integers(8, 20, 10))
    if kind == "text":
        return [
            f"{synthetic_data.generate_sentence(group, rng)} n{index}" for index, group in enumerate(groups)
        ], groups.tolist()
    if kind == "image":
        return [synthetic_data.generate_image(group, rng, 16) for group in groups], groups.tolist()
    return list((rng.normal(size=(len(groups), 5)) + groups[:, None] % 3).astype(np.float32)), groups.tolist()


@EVERY_LAYOUT
def test_metrics_ignore_row_order(run, layout):
    rng = np.random.default_rng(0)
    items, groups = create_learnable_items(LAYOUT_KINDS[layout], rng)
    order = (
        np.argsort(-np.array(groups), kind="stable") if layout is layouts.write_pairs else rng.permutation(len(items))
    )
    renamed = [9 - group for group in groups] if layout is layouts.write_pairs else groups
    reordered_overrides = write_layout(layout, [items[row] for row in order], [renamed[row] for row in order])
    # An image encoder's weights depend slightly on the row order, which the geometry metrics show.
    actual = run(*reordered_overrides, "eval.geometry=false")
    expected = run(*write_layout(layout, items, groups), "eval.geometry=false")
    assert select_metrics(actual) == select_metrics(expected)


def test_metrics_ignore_file_format_and_letter_case(run):
    items, groups = create_learnable_items("text", np.random.default_rng(0))
    expected = select_metrics(run(*write_layout(layouts.write_table, items, groups)))
    for name in TABLE_WRITERS:
        assert select_metrics(run(*write_layout(layouts.write_table, items, groups, name=name))) == expected, name
    assert (
        select_metrics(run(*write_layout(layouts.write_table, items, [float(group) for group in groups]))) == expected
    )
    assert select_metrics(run(*write_layout(layouts.write_table, [item.upper() for item in items], groups))) == expected
    items, groups = create_learnable_items("image", np.random.default_rng(0))
    assert select_metrics(run(*write_layout(layouts.write_images, items, groups, suffix="tiff"))) == select_metrics(
        run(*write_layout(layouts.write_images, items, groups))
    )


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), ([1e4, 1, 0.01, 1, 3], [0, 2016, 52, 1.7e9, 0])])
def test_metrics_ignore_dtype_unit_and_offset(run, unit, offset):
    items, groups = create_learnable_items("vector", np.random.default_rng(0))
    expected = flatten_metrics(select_metrics(run(*write_layout(layouts.write_vectors, items, groups))))
    changed = np.array(items, np.float64) * unit + offset
    assert flatten_metrics(select_metrics(run(*write_layout(layouts.write_vectors, changed, groups)))) == pytest.approx(
        expected, abs=0.1
    )


def list_unseen_groups(overrides):
    """Return the number in the name of each group that the split holds out entirely."""
    task = load_dataset(compose_config(*overrides)).unseen
    return {int(re.search(r"\d+", task.classes[label])[0]) for label in task.fit.labels} if task else set()


@EVERY_LAYOUT
def test_split_separates_no_duplicates(run, layout):
    """Otherwise an item's nearest neighbour would be its duplicate."""
    rng = np.random.default_rng(0)
    items = create_random_items(LAYOUT_KINDS[layout], 300, rng)
    duplicates = [create_duplicate(item, rng) for item in items]
    results = run(*write_layout(layout, items + duplicates, [*range(15)] * 40))
    assert results["scores"]["recall@1"] < 45
    assert results["metrics"].get("top-1", {}).get("knn", 0) < 30


@EVERY_LAYOUT
def test_judge_excludes_duplicates_of_training_items(run, layout):
    rng = np.random.default_rng(0)
    items = create_random_items(LAYOUT_KINDS[layout], 300, rng)
    groups = [*range(15)] * 20
    overrides = write_layout(layout, items, groups)
    original = run(*overrides, folder="run")["data"]
    # Other group names give another split of duplicates of the same items.
    new_overrides = write_layout(
        layout, [create_duplicate(item, rng) for item in items], [group + 100 for group in groups]
    )
    call_main("judge", "run", next(word for word in new_overrides if "dataset.path" in word), "--output", "judged")
    judged = json.loads(Path("judged/results.json").read_text())["data"]

    assert judged["held_out_items"] <= original["held_out_items"]
    if layout is not layouts.write_pairs:  # pairs have no group names, so their split is the same
        assert judged["left_out"][ExclusionReason.TRAINED] > 0
    untrained_groups = list_unseen_groups(overrides) & {group - 100 for group in list_unseen_groups(new_overrides)}
    assert judged["unseen_classes"] == (len(untrained_groups) if len(untrained_groups) >= 2 else 0)


def test_mean_words_split_treats_reordered_text_as_duplicate(run):
    rng = np.random.default_rng(0)
    items = create_random_items("text", 200, rng)
    reversed_texts = [" ".join(reversed(item.split())) for item in items]
    assert (
        run(*write_layout(layouts.write_table, items + reversed_texts, [*range(10)] * 40))["metrics"]["top-1"]["knn"]
        < 30
    )
