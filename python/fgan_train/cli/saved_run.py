"""A run of `fgan train` as its run.json describes it: its networks, data and samples."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image
from torch import Tensor, nn

from .. import networks, pictures
from .._common.checks import require_choice
from .._common.files import CHECKPOINT, RUN_CONFIG, atomic_write
from .._common.seeding import seeded
from ..data.column_laws import TableEncoding, calibrated
from ..data.encoding import Encoding
from ..data.sources import Source, open_source, open_table
from ..data.table_files import is_table
from ..training.adversarial import Trainer
from ..training.base_trainer import BaseTrainer
from ..training.checkpoints import FORMAT_VERSION, load_checkpoint, require_version
from ..training.distance import DistanceTrainer
from ..training.vae import VAETrainer
from .settings import Settings

if TYPE_CHECKING:
    import pandas

TABLE_FORMAT = 2  # Its encoding has a law for each column.
CALIBRATION_ROWS = 2**16  # They give a share of 1% to within 4% of itself.
CALIBRATION_VALUES = 2**24


@dataclass
class Run:
    """What `run.json` holds."""

    settings: Settings
    encoding: Encoding
    classes: list[str] = field(default_factory=list)
    from_array: bool = False
    autocast: bool | None = None

    @classmethod
    def read(cls, folder: Path) -> "Run":
        path = folder / RUN_CONFIG
        if not path.is_file():
            raise FileNotFoundError(f"{folder} is not a run of fgan train: it has no {RUN_CONFIG}")
        try:
            saved = json.loads(path.read_bytes())
            if (version := saved.pop("format_version")) == TABLE_FORMAT:
                encoding: Encoding = TableEncoding.from_json(**saved.pop("encoding"))
            else:
                require_version(path, version)
                encoding = Encoding(**saved.pop("encoding"))
            return cls(Settings(**saved.pop("settings")), encoding, **saved)
        except (json.JSONDecodeError, UnicodeError, AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged: {error}") from error

    def write(self, folder: Path) -> None:
        version = TABLE_FORMAT if isinstance(self.encoding, TableEncoding) else FORMAT_VERSION
        saved = {"format_version": version, **asdict(self)}
        with atomic_write(folder / RUN_CONFIG) as file:
            # A class folder's name need not be valid UTF-8.
            text = json.dumps(saved, indent=1, ensure_ascii=False)
            file.write(text.encode(errors="backslashreplace"))

    def open_data(self, path: Path) -> Source:
        """`path`, encoded as this run's own data was."""
        if isinstance(self.encoding, TableEncoding) and not self.from_array:
            return open_table(path, self.encoding)
        if is_table(path):
            raise ValueError(f"the run did not learn from a table such as {path}")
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
        options["average"] = 0.9995
        if settings.method == "vae":
            options["likelihood"] = "bernoulli" if image else "gaussian"
            return VAETrainer(generator, critic, **settings.options_of(VAETrainer), **options)
        options["prior"] = "uniform" if image else "normal"
        if settings.method == "fgan":
            return Trainer(generator, critic, **settings.options_of(Trainer), **options)
        options["distance"] = settings.method
        return DistanceTrainer(generator, **settings.options_of(DistanceTrainer), **options)

    def least_memory(self, batch_size: int) -> int:
        """Bytes of a step: weights, gradients, Adam's two moments, and the layers' outputs."""
        outputs: list[int] = []
        both = self.settings.method in ("fgan", "vae")
        with torch.device("meta"):
            generator, critic = self._networks()
            trained = nn.ModuleList([generator, critic] if both else [generator])
            for layer in trained.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
                    layer.register_forward_hook(lambda _, __, out: outputs.append(out[0].numel()))
            labels = torch.zeros(2, dtype=torch.int64) if self.classes else None
            critic(generator(torch.zeros(2, self.settings.latent), labels), labels)
        return 16 * sum(p.numel() for p in trained.parameters()) + 4 * batch_size * sum(outputs)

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
        if self.settings.network == "residual":
            return (
                networks.residual_generator(shape, latent, width),
                networks.mlp_critic(shape, [width] * 3, outputs=outputs, activation=nn.LeakyReLU),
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
        samples = trainer.sample(count, labels, seed=seed)
        if not self.settings.calibrate:
            return samples
        rows = min(CALIBRATION_ROWS, CALIBRATION_VALUES // samples.shape[1])
        return calibrated(samples, trainer.sample(rows, seed=-1))

    def picture(self, samples: Tensor, data: Tensor | None = None) -> Image.Image:
        if self.encoding.is_image:
            by_class = 1 < len(self.classes) <= 20 and len(samples) >= len(self.classes) ** 2
            return pictures.image_grid(samples, len(self.classes) if by_class else None)
        beside: pictures.Panels = {} if data is None else {"data": (self._points(data), None)}
        return pictures.scatter(beside | {"samples": (None, self._points(samples))})

    def _points(self, encoded: Tensor) -> Tensor:
        """In the data's units. A missing value is drawn at the low end of its axis."""
        rows = self.encoding.decode(encoded).reshape(len(encoded), -1)
        return rows.where(~rows.isnan(), rows.nan_to_num(torch.inf).amin(0)).nan_to_num(posinf=0)

    def frame(self, samples: Tensor) -> "pandas.DataFrame":
        """Samples as a table, with the data's names and types."""
        import pandas

        decoded = self.encoding.decode(samples).numpy()
        if isinstance(self.encoding, TableEncoding):
            return self.encoding.frame(decoded)
        return pandas.DataFrame(decoded.reshape(len(decoded), -1)).rename(columns=str)


def load_run(folder: Path, device: str | None = None) -> tuple[Run, BaseTrainer]:
    run = Run.read(folder)
    trainer = run.build(device=device)
    trainer.load_state_dict(load_checkpoint(folder / CHECKPOINT))
    return run, trainer
