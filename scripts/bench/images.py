"""A training step on images, with cropping and flipping."""

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision import transforms

import curlrun
from curlrun.cli.config import compose_config
from curlrun.pipeline import build_experiment
from scripts.bench.harness import (
    DATA_LOADER_OPTIONS,
    HAS_CUDA,
    Row,
    Timing,
    create_train_step,
    enable_mixed_precision,
    get_device,
    time_step,
)

CLASS_COUNT = 100
PIXEL_MEAN = 122
PIXEL_STD = 68


class AugmentedImages(torch.utils.data.Dataset):
    def __init__(self, pixels, labels, padding):
        self.pixels = pixels
        self.labels = labels
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(pixels.shape[1], padding),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize([PIXEL_MEAN / 255] * 3, [PIXEL_STD / 255] * 3),
            ]
        )

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def create_workload(encoder_name, image_size, batch_size):
    """Return a config, a dataset of random images, and their labels."""
    image_count = min(50_000, 100_000_000 // image_size**2) // CLASS_COUNT * CLASS_COUNT
    pixels = np.random.default_rng(0).integers(256, size=(image_count, image_size, image_size, 3), dtype=np.uint8)
    labels = np.arange(image_count) % CLASS_COUNT
    overrides = "train.augment.colour=0", "train.augment.cutout=0", "dataset.blocks=null"
    config = compose_config(
        "+experiment=cifar100", f"encoder={encoder_name}", f"train.batch_size={batch_size}", *overrides
    )
    return config, curlrun.dataset_from("noise", pixels, labels, "test", unseen=0), labels


def measure_step(encoder_name, image_size, batch_size):
    config, dataset, _ = create_workload(encoder_name, image_size, batch_size)
    with FlopCounterMode(display=False) as counter:
        build_experiment(config, dataset).encoder(torch.zeros(3, image_size, image_size, 3)).sum().backward()
    return Timing(time_step(create_train_step(config, dataset)), flops=counter.get_total_flops() * batch_size / 3)


def build_peer_model(encoder_name, config, dataset):
    """Return a model and its optimiser. VGG-16 is torchvision's; the other models have curlrun's layers."""
    if encoder_name == "vgg16":
        model = nn.Sequential(torchvision.models.vgg16_bn().features, nn.Flatten(), nn.Linear(512, 100))
    else:
        encoder = build_experiment(config, dataset).encoder
        model = nn.Sequential(encoder.stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), encoder.head)
    torch.backends.cudnn.benchmark = True
    model = model.to(get_device(), memory_format=torch.channels_last)
    return model, torch.optim.SGD(model.parameters(), 0.001, momentum=0.9, nesterov=True, fused=True)


def measure_metric_learning_step(encoder_name, image_size, batch_size):
    from pytorch_metric_learning import losses, samplers

    config, dataset, labels = create_workload(encoder_name, image_size, batch_size)
    model, optimizer = build_peer_model(encoder_name, config, dataset)
    items_per_class = next(m for m in range(3, batch_size) if batch_size % m == 0 and m * CLASS_COUNT >= batch_size)
    loss = losses.SupConLoss()
    loader = torch.utils.data.DataLoader(
        AugmentedImages(dataset.items.array, labels, padding=image_size // 8),
        batch_sampler=samplers.MPerClassSampler(labels, items_per_class, batch_size, num_batches=1000),
        pin_memory=HAS_CUDA,
        **DATA_LOADER_OPTIONS,
    )
    batches = iter(loader)

    def train_step():
        x, y = next(batches)
        with enable_mixed_precision():
            z = model(x.to(get_device(), non_blocking=True).contiguous(memory_format=torch.channels_last))
        optimizer.zero_grad()
        loss(z.float(), y.to(get_device(), non_blocking=True)).backward()
        optimizer.step()

    return Timing(time_step(train_step))


def measure_minimal_loop_step(encoder_name, image_size, batch_size):
    """The images are resident on the device, and are not augmented."""
    config, dataset, _ = create_workload(encoder_name, image_size, batch_size)
    model, optimizer = build_peer_model(encoder_name, config, dataset)
    pixels = torch.from_numpy(dataset.items.array).to(get_device())
    loss = curlrun.BlockLoss(4)

    def train_step():
        x = pixels[torch.randint(len(pixels), (batch_size,), device=get_device())].permute(0, 3, 1, 2) / 255
        with enable_mixed_precision():
            z = model(x)
        optimizer.zero_grad()
        loss(z.view(-1, 3, 100)).backward()
        optimizer.step()

    return Timing(time_step(train_step))


CUDA_CASES = [("vgg16", 32, 1020), ("convnet", 32, 1020), ("convnet", 64, 777), ("resnet18", 224, 255)]
CPU_CASES = [("vgg16", 32, 255), ("convnet", 32, 384), ("convnet", 64, 333), ("resnet18", 224, 33)]
CASES = CUDA_CASES if HAS_CUDA else CPU_CASES
PEERS = {"pytorch-metric-learning": measure_metric_learning_step, "minimal loop": measure_minimal_loop_step}
ROWS = [Row("Step: {}, {} px, batch {}".format(*case), measure_step, PEERS, case) for case in CASES]
