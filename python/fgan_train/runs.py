"""A run of `fgan train`: starting or resuming it, its networks, and its samples."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

import fgan_ops

from . import networks, pictures, storage
from .base import BaseTrainer
from .checks import require_choice
from .data import Source, open_source
from .devices import resolve_device
from .encoding import Encoding
from .images import ImageFolder
from .methods import DistanceTrainer, VAETrainer
from .randomness import seeded
from .settings import ADVERSARIAL_SETTINGS, Settings, option_name
from .storage import RUN_CONFIG
from .trainer import Trainer

GRID_SAMPLES = 100
SCATTER_SAMPLES = 2000


@dataclass
class Run:
    """What `run.json` holds."""

    settings: Settings
    encoding: Encoding
    classes: list[str] = field(default_factory=list)
    from_array: bool = False

    @classmethod
    def read(cls, folder: Path) -> "Run":
        path = folder / RUN_CONFIG
        if not path.is_file():
            raise FileNotFoundError(f"{folder} is not a run of fgan train: it has no {RUN_CONFIG}")
        try:
            saved = json.loads(path.read_bytes())
            storage.require_version(path, saved.pop("format_version"))
            return cls(
                Settings(**saved.pop("settings")), Encoding(**saved.pop("encoding")), **saved
            )
        except (json.JSONDecodeError, UnicodeError, AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged: {error}") from error

    def write(self, folder: Path) -> None:
        saved = {"format_version": storage.FORMAT_VERSION, **asdict(self)}
        with storage.atomic_write(folder / RUN_CONFIG) as file:
            # A class folder's name need not be valid UTF-8.
            text = json.dumps(saved, indent=1, ensure_ascii=False)
            file.write(text.encode(errors="backslashreplace"))

    def open_data(self, path: Path) -> Source:
        """`path`, encoded as this run's own data was."""
        shape = self.encoding.shape
        source = open_source(path, image_shape=shape if self.encoding.is_image else None)
        if source.encoding.shape != shape:
            raise ValueError(
                f"the run's samples have shape {shape}, those of {path} {source.encoding.shape}"
            )
        own, found = self.encoding, source.encoding
        if self.from_array and source.is_array and found.stored_shape == own.stored_shape:
            if own.is_image and not own.scale[0] / 8 <= found.scale[0] <= 8 * own.scale[0]:
                raise ValueError(
                    f"the run's pixels span a range of {own.scale[0]:g}, "
                    f"and those of {path} {found.scale[0]:g}; scale them alike"
                )
            source.encoding = own
        elif not own.is_image:
            source.encoding = own
        return source

    def build(self, **options: Any) -> BaseTrainer:
        """A new trainer. `options` are those that do not change the result's meaning."""
        settings, image = self.settings, self.encoding.is_image
        with seeded("networks", settings.seed):
            generator, critic = self._networks()
        options |= {"lr": settings.lr, "seed": settings.seed, "conditional": settings.conditional}
        options["average"] = 0.9995
        if settings.method == "vae":
            likelihood: Any = "bernoulli" if image else "gaussian"
            return VAETrainer(generator, critic, settings.latent, likelihood, **options)
        options["prior"] = "uniform" if image else "normal"
        if settings.method != "fgan":
            distance: Any = settings.method
            return DistanceTrainer(generator, settings.latent, distance, **options)
        options |= {name: getattr(settings, name) for name in ADVERSARIAL_SETTINGS}
        options["penalty"] = None if settings.penalty == "none" else settings.penalty
        return Trainer(generator, critic, settings.latent, **options)

    def _networks(self) -> tuple[nn.Module, nn.Module]:
        """The generator, and the critic or the VAE's encoder."""
        shape, image, classes = self.encoding.shape, self.encoding.is_image, len(self.classes)
        latent, width = self.settings.latent, self.settings.width
        outputs = 2 * latent if self.settings.method == "vae" else 1
        if self.settings.network == "dcgan":
            # An encoder and a Lipschitz critic must be functions of one sample.
            batch_norm = outputs == 1 and self.settings.penalty != "wgan_gp"
            return (
                networks.dcgan_generator(shape, latent, width, classes=classes),
                networks.dcgan_critic(
                    shape, width, classes=classes, outputs=outputs, batch_norm=batch_norm
                ),
            )
        widths = (max(1, width // 2), width) if image else (width, width)
        activation = nn.ELU if image else nn.LeakyReLU
        return (
            networks.mlp_generator(shape, latent, widths, classes=classes, image=image),
            networks.mlp_critic(
                shape, (width, width), classes=classes, outputs=outputs, activation=activation
            ),
        )

    def draw(
        self, trainer: BaseTrainer, count: int, seed: int = 0, label: str | None = None
    ) -> Tensor:
        """Encoded samples. Those of a conditional run take its classes in turn, or `label`."""
        labels = torch.arange(count) % len(self.classes) if self.classes else None
        if label is not None:
            if not self.classes:
                raise ValueError("--label needs a run that was trained with --conditional")
            require_choice("--label", label, self.classes)
            labels = torch.full((count,), self.classes.index(label))
        return trainer.sample(count, labels, seed=seed)

    def picture(self, samples: Tensor, data: Tensor | None = None) -> Image.Image:
        if self.encoding.is_image:
            by_class = 1 < len(self.classes) <= 20 and len(samples) >= len(self.classes) ** 2
            return pictures.image_grid(samples, len(self.classes) if by_class else None)
        return pictures.scatter({**({} if data is None else {"data": data}), "samples": samples})


def load_run(folder: Path, device: str | None = None) -> tuple[Run, BaseTrainer]:
    run = Run.read(folder)
    trainer = run.build(device=device)
    trainer.load_state_dict(storage.load_checkpoint(folder / storage.CHECKPOINT))
    return run, trainer


def train_run(
    data: Path,
    folder: Path,
    steps: int,
    chosen: dict[str, Any],
    *,
    resume: bool = False,
    device: str | None = None,
    autocast: bool | None = None,
    **options: Any,
) -> BaseTrainer:
    """Start or resume a run. `chosen` holds the settings that the user gave."""
    if "divergence" in chosen:
        chosen = {**chosen, "divergence": str(fgan_ops.get_divergence(chosen["divergence"]))}
    run, source = (
        _resumed(data, folder, chosen) if _holds_run(folder, resume) else _new(data, chosen)
    )
    if autocast is None:
        # bfloat16 has the 8 bits of a pixel, too few for other data.
        autocast = run.encoding.is_image and _has_fast_bfloat16(resolve_device(device))
    trainer = run.build(device=device, autocast=autocast, **options)
    if isinstance(source.stored, ImageFolder):
        source.stored.preload()
    trainer.ranks.wait()  # Every rank has looked at the folder before the first one writes.
    if trainer.ranks.rank == 0 and not (folder / storage.CHECKPOINT).exists():
        run.write(folder)

    def save_grid() -> None:
        if run.encoding.is_image:
            picture = run.picture(run.draw(trainer, GRID_SAMPLES))
        else:
            real = source.read(source.choose(SCATTER_SAMPLES))
            picture = run.picture(run.draw(trainer, SCATTER_SAMPLES), real)
        for path in (folder / "samples" / f"{trainer.steps:07}.png", folder / "samples.png"):
            pictures.save_png(picture, path)

    trainer.fit(
        source,
        steps,
        batch_size=run.settings.batch_size,
        out=folder,
        resume=resume,
        on_checkpoint=save_grid,
    )
    return trainer


def _holds_run(folder: Path, resume: bool) -> bool:
    """Refuses a folder in which something could be overwritten."""
    if (folder / RUN_CONFIG).exists():
        if not resume:
            raise FileExistsError(f"{folder} already holds a run; add --resume, or change --out")
        return True
    if folder.is_file() or any(folder.glob("[!.]*")):
        raise FileExistsError(f"{folder} exists, and is neither an empty folder nor a run")
    return False


def _new(data: Path, chosen: dict[str, Any]) -> tuple[Run, Source]:
    source = open_source(data, size=chosen.get("size"))
    settings = Settings.for_data(source.encoding, chosen)
    if settings.conditional and not source.classes:
        raise ValueError("--conditional needs idx label files, or every image in a class's folder")
    classes = list(source.classes) if settings.conditional else []
    return Run(settings, source.encoding, classes, source.is_array), source


def _resumed(data: Path, folder: Path, chosen: dict[str, Any]) -> tuple[Run, Source]:
    run = Run.read(folder)
    for name, value in chosen.items():
        if value != (saved := getattr(run.settings, name)):
            option = option_name(name)
            was = f"without {option}" if saved is None else f"with {option} {saved}, not {value}"
            raise ValueError(
                f"{folder} was started {was}; leave the option out to resume, or change --out"
            )
    source = run.open_data(data)
    if run.classes and run.classes != list(source.classes):
        raise ValueError(f"{data} does not have the run's classes: {', '.join(run.classes)}")
    return run, source


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
