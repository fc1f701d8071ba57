"""Pretrained image encoders, built by timm or transformers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from curlrun.data.items import Items
from curlrun.data.pixels import ImageResize
from curlrun.encoders.base import Encoder, EncoderSpec
from curlrun.encoders.image_processors import (
    Transform,
    create_probe_image,
    describe_timm_resize,
    list_resize_candidates,
    measure_normalisation,
    select_resize,
)
from curlrun.encoders.pretrained import (
    PretrainedEncoder,
    build_transformers_model,
    check_checkpoint_keys,
    check_embeddings,
    describe_transformers_model,
    translate_load_errors,
)
from curlrun.errors import CurlrunError, ParameterError, import_optional_dependency
from curlrun.serialization.files import read_json

# Images are resized to the pretraining resolution for every other transformers model type.
VARIABLE_SIZE_MODEL_TYPES = ("dinov2", "dinov3", "resnet", "convnext", "regnet")
# Prefixes of the options of `timm.create_model` itself. A stored file must not select a path or a download with them.
TIMM_FACTORY_OPTIONS = ("pretrained", "checkpoint_path", "cache_dir", "num_classes")
CLASS_TOKEN_NAMES = ("cls_token", "class_token", "class_embedding")
INTERPOLATION_MODES = {Image.Resampling.NEAREST: "nearest-exact", Image.Resampling.BILINEAR: "bilinear"}  # or bicubic
MAX_PIXEL_ERROR = 2  # the mean absolute difference from the library's input, in levels of 255


class PretrainedImageEncoder(PretrainedEncoder):
    """With `freeze_norms`, BatchNorm keeps its pretrained statistics, which a small data set would degrade.

    With `resize_on_decode`, the caller decodes images to `native_size` with `image_resize`. Otherwise they have a data
    set's size, and `forward` applies the library's crop and interpolation to them.
    """

    kinds = ("image",)
    centre: Tensor  # each channel's mean
    spread: Tensor  # each channel's standard deviation

    def __init__(
        self, body: Any, dim: int, derived: dict[str, Any], frozen: bool, freeze_norms: bool, resize_on_decode: bool
    ) -> None:
        super().__init__(body.to(memory_format=torch.channels_last), dim, frozen)
        input_config = derived["input"]
        self.freeze_norms = freeze_norms
        self.native_size = list(input_config["input_size"][1:])
        self.requires_native_size = input_config["fixed_input_size"]
        self.channel_order = input_config.get("channel_order", [0, 1, 2])
        self.library_resize = ImageResize(**derived["resize"]) if "resize" in derived else None
        self.image_resize = self.library_resize if resize_on_decode else None
        self.register_buffer("centre", 255 * torch.tensor(input_config["mean"]))
        self.register_buffer("spread", 255 * torch.tensor(input_config["std"]))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.body.modules():
            if self.freeze_norms and isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def sample_batch(self) -> tuple[Tensor, ...]:
        return ((torch.arange(224 * 224 * 3) % 251).view(1, 224, 224, 3).to(torch.uint8),)

    def _preprocess_images(self, images: Tensor) -> Tensor:
        if self.channel_order != [0, 1, 2]:
            images = torch.stack([images[..., channel] for channel in self.channel_order], -1)
        pixels = images.float()
        if self.library_resize and not self.image_resize:
            pixels = self._resize_and_crop(pixels, self.library_resize)
        x = ((pixels - self.centre) / self.spread).permute(0, 3, 1, 2)
        if self.requires_native_size and list(x.shape[2:]) != self.native_size:
            return F.interpolate(x, self.native_size, mode="bilinear")
        return x

    def _resize_and_crop(self, pixels: Tensor, resize: ImageResize) -> Tensor:
        """Apply `resize`, scaled to the size of `pixels` if the model accepts any size."""
        crop_height, crop_width = self.native_size if self.requires_native_size else pixels.shape[1:3]
        height = crop_height * resize.height // self.native_size[0]
        width = crop_width * resize.width // self.native_size[1]
        if pixels.shape[1:3] != (height, width):
            mode = INTERPOLATION_MODES.get(Image.Resampling(resize.interpolation), "bicubic")
            resized = F.interpolate(
                pixels.permute(0, 3, 1, 2), (height, width), mode=mode, antialias=mode != "nearest-exact"
            )
            pixels = resized.permute(0, 2, 3, 1).clamp(0, 255)
        top = resize.compute_offset(height, crop_height)
        left = resize.compute_offset(width, crop_width)
        return pixels[:, top : top + crop_height, left : left + crop_width]

    @classmethod
    @torch.no_grad()
    def _verify_spec(
        cls, model: str, spec: EncoderSpec, library_name: str, transform: Transform, embed: Callable[[Tensor], Tensor]
    ) -> None:
        """Raise `ParameterError` unless the encoder of `spec` reproduces the library's `transform` and `embed`."""
        with torch.random.fork_rng([]), translate_load_errors(model):
            encoder: Any = cls(spec.arguments["derived"], resize_on_decode=True).eval()  # type: ignore[call-arg]
            encoder.load_state_dict(spec.weights, strict=False)
            image = create_probe_image()
            images = torch.tensor(np.asarray(encoder.image_resize.resize_image(image, *encoder.native_size)))[None]
            inputs = encoder._preprocess_images(images)
            error = ((inputs - transform(image)) * encoder.spread.view(-1, 1, 1)).abs().mean()
            if not error <= MAX_PIXEL_ERROR:
                raise ParameterError(
                    "model",
                    model,
                    f"is unsupported: its preprocessing in {library_name} is more than a resize, a centre crop and a "
                    f"normalisation, such as padding. Pixels differ by {error:.1f} of 255 (limit: {MAX_PIXEL_ERROR}).",
                )
            check_embeddings(model, library_name, encoder(images), embed(inputs))


class TimmModel(PretrainedImageEncoder):
    """The pooled features of a timm model."""

    is_compilable = True

    def __init__(
        self, derived: dict[str, Any], frozen: bool = False, freeze_norms: bool = False, resize_on_decode: bool = False
    ) -> None:
        timm = import_optional_dependency("timm", "pretrained")
        architecture = derived["architecture"]
        if not timm.is_model(architecture) or ":" in architecture:
            raise CurlrunError(f"timm {timm.__version__} has no architecture {architecture}.")
        model_args = derived.get("model_args", {})
        model_args = {key: value for key, value in model_args.items() if not key.startswith(TIMM_FACTORY_OPTIONS)}
        body = timm.create_model(architecture, num_classes=0, pretrained_cfg_overlay=derived["input"], **model_args)
        dim = getattr(body, "head_hidden_size", body.num_features)
        super().__init__(body, dim, derived, frozen, freeze_norms, resize_on_decode)

    @classmethod
    def for_settings(cls, settings: dict[str, Any]) -> type[Encoder]:
        return TransformersImageModel if _is_transformers_model(settings["model"]) else cls

    @classmethod
    def adapt(  # type: ignore[override]
        cls, items: Items, train: np.ndarray, model: str, match_library: bool = True, **settings: Any
    ) -> EncoderSpec:
        """Load `model`. Without `match_library`, only its mean and standard deviation apply, and it is not verified."""
        timm = import_optional_dependency("timm", "pretrained")
        source = f"local-dir:{model}" if Path(model).is_dir() else model.removeprefix("timm/")
        scheme, location = timm.models.parse_model_name(source)
        with translate_load_errors(model):
            body = timm.create_model(source, pretrained=True, num_classes=0)
            config = _read_model_config(location) if scheme else {}
        derived = {
            "architecture": body.pretrained_cfg["architecture"],
            "input": {key: body.pretrained_cfg.get(key) for key in ("mean", "std", "input_size", "fixed_input_size")},
            "model_args": config.get("model_args") or {},  # overrides of the architecture, such as its depth
        }
        spec = EncoderSpec(settings | {"derived": derived}, body.state_dict(prefix="body."))
        if match_library:
            data_config = timm.data.resolve_data_config(model=body)
            derived["resize"] = describe_timm_resize(data_config)._asdict()
            cls._verify_spec(model, spec, "timm", timm.data.create_transform(**data_config), body.eval())
        return spec

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(self._preprocess_images(images)))


class TransformersImageModel(PretrainedImageEncoder):
    """The pooled output of a transformers model; without pooler weights, its class token, or else its mean patch."""

    def __init__(
        self, derived: dict[str, Any], frozen: bool = False, freeze_norms: bool = False, resize_on_decode: bool = False
    ) -> None:
        body = build_transformers_model(derived["class"], derived["config"])
        super().__init__(body, derived["dim"], derived, frozen, freeze_norms, resize_on_decode)
        self.derived = derived

    @classmethod
    def adapt(  # type: ignore[override]
        cls, items: Items, train: np.ndarray, model: str, match_library: bool = True, **settings: Any
    ) -> EncoderSpec:
        """Load `model`. Without `match_library`, only its mean and standard deviation apply, and it is not verified."""
        transformers = import_optional_dependency("transformers", "pretrained")
        model = model.removeprefix("hf-hub:")
        with translate_load_errors(model):
            full_model, loading_info = transformers.AutoModel.from_pretrained(
                model, trust_remote_code=False, use_safetensors=True, output_loading_info=True
            )
            body = getattr(full_model, "vision_model", full_model).float().eval()  # CLIP also has a text model
            if body.main_input_name != "pixel_values" or not hasattr(body, "config"):
                raise ParameterError("model", model, "is not an image model.")
            processor = transformers.AutoImageProcessor.from_pretrained(model, trust_remote_code=False)
            input_shape = processor(np.zeros((256, 256, 3), np.uint8), return_tensors="pt")["pixel_values"].shape
            with torch.no_grad():
                output = body(pixel_values=torch.zeros(input_shape))
        lacks_pooler_weights = any("pooler" in key for key in loading_info["missing_keys"])
        uses_pooler = output.get("pooler_output") is not None and not lacks_pooler_weights
        derived = describe_transformers_model(body) | {
            "input": {
                "mean": list(processor.image_mean) if processor.do_normalize else [0.0],
                "std": list(processor.image_std) if processor.do_normalize else [1.0],
                "input_size": list(input_shape[1:]),
                "fixed_input_size": not body.config.model_type.startswith(VARIABLE_SIZE_MODEL_TYPES),
            },
            "pooled": uses_pooler,
        }
        derived["dim"] = _extract_features(output, derived).shape[1]
        spec = EncoderSpec(settings | {"derived": derived}, body.state_dict(prefix="body."))
        if match_library:
            check_checkpoint_keys(model, full_model, loading_info)
            cls._match_library(model, spec, body, processor)
        return spec

    @classmethod
    def _match_library(cls, model: str, spec: EncoderSpec, body: Any, processor: Any) -> None:
        """Add the preprocessing and pooling of the library to `spec`, and verify the result."""

        def transform(image: Image.Image) -> Tensor:
            return processor(image, return_tensors="pt")["pixel_values"][0]

        def embed(inputs: Tensor) -> Tensor:
            return _extract_features(body(pixel_values=inputs), derived)

        derived = spec.arguments["derived"]
        derived["has_class_token"] = any(name in key for key in spec.weights for name in CLASS_TOKEN_NAMES)
        if body.config.model_type == "vit_mae":  # it masks random patches even in evaluation mode
            derived["config"]["mask_ratio"] = body.config.mask_ratio = 0.0
        with translate_load_errors(model):
            derived["input"] |= measure_normalisation(transform)
            if transform(create_probe_image()).shape != tuple(derived["input"]["input_size"]):
                raise ParameterError("model", model, "is unsupported: its input size depends on the image's shape.")
            candidates = list_resize_candidates(processor, *derived["input"]["input_size"][1:])
            derived["resize"] = select_resize(candidates, transform, derived["input"])._asdict()
        cls._verify_spec(model, spec, "transformers", transform, embed)

    def forward(self, images: Tensor) -> Tensor:
        inputs = {"pixel_values": self._preprocess_images(images)}
        if self.body.config.model_type == "vit_mae" and not self.body.config.mask_ratio:
            # The model sorts its patches by `noise`, which is random by default.
            patch_indices = torch.arange(self.body.embeddings.patch_embeddings.num_patches, device=images.device)
            inputs["noise"] = patch_indices.float().expand(images.shape[0], -1)
        return self.head(_extract_features(self.body(**inputs), self.derived))

    def capturable(self, device: torch.device) -> bool:
        return False


def _is_transformers_model(model: str) -> bool:
    """Return whether `model` has a config.json without timm's key `architecture`."""
    location = model.removeprefix("hf-hub:")
    if not Path(model).is_dir() and ("/" not in location or location.startswith("timm/")):
        return False
    with translate_load_errors(model):
        return "architecture" not in _read_model_config(location)


def _read_model_config(location: str) -> dict[str, Any]:
    """Read the config.json of a directory, or of a hub repository that is given as NAME or NAME@REVISION."""
    if Path(location).is_dir():
        return read_json(Path(location, "config.json"))
    repository, _, revision = location.partition("@")
    hub = import_optional_dependency("huggingface_hub", "pretrained")
    return read_json(Path(hub.hf_hub_download(repository, "config.json", revision=revision or None)))


def _extract_features(output: Any, derived: dict[str, Any]) -> Tensor:
    if derived["pooled"]:
        return output.pooler_output.flatten(1)
    states = output.last_hidden_state
    if states.ndim == 4:
        return states.mean((2, 3))
    return states[:, 0] if derived.get("has_class_token", True) else states.mean(1)
