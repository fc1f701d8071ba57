"""Small synthetic datasets and models, and the overrides of a short run."""

import csv
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
from forked_python import run_forked_python
from PIL import Image

PROJECT_ROOT = Path(__file__).parents[1]
QUICK_OVERRIDES = [
    "train.steps=4",
    "eval.draws=2",
    "eval.tasks=20",
    "eval.probes=0",
    "eval.baselines=false",
    "eval.theory=false",
    "device=cpu",
]
STOP_WORDS = "the a of and it was in to".split()


def run_module(*arguments, module="curlrun", cwd=None, new_interpreter=False, **options):
    """Run `python -m MODULE ARGUMENTS`, and return the completed process without checking its exit status.

    The process is a `ForkedPython`, unless `new_interpreter` is true or there are `options` for `subprocess.run`.
    """
    if not (new_interpreter or options):
        return run_forked_python("-m", module, *arguments, cwd=cwd)
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, **options)


def generate_image(group, rng, size=32):
    """Return a 4 × 4 colour grid that depends only on `group`, upscaled to `size` pixels, with noise from `rng`."""
    pattern = np.random.default_rng(group).integers(40, 215, (4, 4, 3)).repeat(size // 4, 0).repeat(size // 4, 1)
    return (pattern + rng.normal(0, 30, pattern.shape)).clip(0, 255).astype(np.uint8)


def generate_sentence(topic, rng):
    words = [
        f"t{topic}w{rng.integers(6)}" if rng.random() < 0.5 else rng.choice(STOP_WORDS)
        for _ in range(rng.integers(5, 12))
    ]
    return " ".join(words).capitalize() + "."


def write_cifar100(root, train_class_size=14, test_class_size=7):
    directory = root / "cifar-100-python"
    directory.mkdir()
    rng = np.random.default_rng(0)
    contents = {
        "meta": {
            "fine_label_names": [f"fine{n}" for n in range(100)],
            "coarse_label_names": [f"coarse{n}" for n in range(20)],
        }
    }
    for name, class_size in (("train", train_class_size), ("test", test_class_size)):
        labels = list(range(100)) * class_size
        rows = np.stack([generate_image(label, rng).transpose(2, 0, 1).ravel() for label in labels])
        contents[name] = {"data": rows, "fine_labels": labels, "coarse_labels": [label // 5 for label in labels]}
    for name, content in contents.items():
        (directory / name).write_bytes(pickle.dumps(content, 2))


def write_imdb(directory, review_count=20):
    rng = np.random.default_rng(0)
    for subset, topic in [("train/neg", 0), ("train/pos", 1), ("train/unsup", 2), ("test/neg", 0), ("test/pos", 1)]:
        (directory / subset).mkdir(parents=True)
        suffix = " Onlyintest." if subset.startswith("test") else ""
        for index in range(review_count):
            text = "<br /><br />".join(generate_sentence(topic, rng) for _ in range(1 + index % 14))
            (directory / subset / f"{index}_1.txt").write_text(text + suffix)
    (directory / "train/unsup/copy_0.txt").write_text((directory / "test/pos/5_1.txt").read_text())


def write_articles(directory, article_count=12, line_count=40):
    directory.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for topic in range(article_count):
        lines = [generate_sentence(topic, rng) + "\n" for _ in range(line_count)]
        (directory / f"Topic_{topic}.txt").write_text("".join(lines))
    return directory


def write_word_vectors(path, dim=12):
    rng = np.random.default_rng(0)
    words = STOP_WORDS + [f"t{topic}w{n}" for topic in range(12) for n in range(4)]
    with path.open("w") as file:
        for word in words:
            print(word, *(f"{value:.4f}" for value in rng.normal(size=dim)), file=file)


def write_image_groups(directory, group_count=8, group_size=15, names=None):
    rng = np.random.default_rng(0)
    for group, name in enumerate(names or [f"product {n}" for n in range(group_count)]):
        (directory / name).mkdir(parents=True)
        for index in range(group_size):
            Image.fromarray(generate_image(group, rng, 40)).save(directory / name / f"{index}.png")
    return directory


def generate_ticket_rows(ticket_count=30, rows_per_ticket=12):
    rng = np.random.default_rng(0)
    rows = [
        [f"{ticket:03}", f"{generate_sentence(ticket % 3, rng)} Café n{ticket}, again", f"topic {ticket % 3}"]
        for ticket in range(ticket_count)
        for _ in range(rows_per_ticket)
    ]
    return [["ticket", "message", "topic"], *rows]


def write_csv(path, rows, encoding="utf-8", **dialect):
    with Path(path).open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def generate_blobs(sizes, dim=4, noise_std=1.0, seed=0):
    """Return Gaussian points and their labels. The class means do not depend on `seed`."""
    y = np.repeat(np.arange(len(sizes)), sizes)
    means = np.random.default_rng(0).normal(size=(len(sizes), dim))
    return means[y] + noise_std * np.random.default_rng([1, seed]).normal(size=(len(y), dim)), y


def generate_intents(class_count=4, class_size=5, seed=0):
    """Return texts in the vocabulary of `save_tiny_transformer`, and their labels."""
    rng = np.random.default_rng(seed)
    topics = np.repeat(np.arange(class_count), class_size)
    return [generate_sentence(topic, rng) for topic in topics], np.array([f"c{topic}" for topic in topics])


def save_tiny_transformer():
    """Save a random BERT in the working directory, and return the override that selects it."""
    import transformers

    topic_words = [f"t{topic}w{n}" for topic in range(12) for n in range(6)]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *STOP_WORDS, *topic_words]
    Path("bert").mkdir(exist_ok=True)
    Path("bert/vocab.txt").write_text("\n".join(words))
    config = transformers.BertConfig(
        vocab_size=len(words), hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    transformers.BertModel(config).save_pretrained("bert")
    return "encoder.model=bert"


def save_tiny_timm():
    import timm

    timm.models.save_for_hf(timm.create_model("test_resnet"), "net", safe_serialization=True)
    return "encoder.model=net"


def save_tiny_dinov2():
    import transformers

    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    transformers.Dinov2Model(config).save_pretrained("dino")
    transformers.BitImageProcessor(size={"shortest_edge": 32}, crop_size=28).save_pretrained("dino")
    return "encoder.model=dino"
