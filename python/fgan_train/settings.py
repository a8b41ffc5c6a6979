"""The settings of `fgan train`, and the defaults that suit each kind of data."""

from dataclasses import dataclass
from typing import Any, get_type_hints

from .checks import require_choice
from .encoding import Encoding
from .networks import SMALLEST_DCGAN_IMAGE
from .penalties import PENALTIES, default_penalty

ADVERSARIAL_SETTINGS = (
    "divergence",
    "update",
    "critic_steps",
    "mode",
    "critic_loss",
    "critic_lr",
    "penalty",
    "penalty_weight",
)
LARGEST_MLP_IMAGE = 32


@dataclass
class Settings:
    """Everything that decides a run's result. `for_data` fills in what depends on the data."""

    network: str
    width: int
    batch_size: int
    latent: int
    lr: float
    critic_lr: float
    penalty: str
    penalty_weight: float
    method: str = "fgan"
    divergence: str = "gan"
    update: str = "single-step"
    critic_steps: int = 1
    mode: str | None = None
    critic_loss: str | None = None
    conditional: bool = False
    size: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        """People edit run.json."""
        for name, kind in get_type_hints(Settings).items():
            if not isinstance(value := getattr(self, name), int | float if kind is float else kind):
                raise TypeError(f"{name} cannot be {value!r}")

    @classmethod
    def for_data(cls, encoding: Encoding, chosen: dict[str, Any]) -> "Settings":
        method = chosen.get("method", "fgan")
        require_choice("method", method, ("fgan", "mmd", "energy", "vae"))
        if method != "fgan" and (unused := [key for key in ADVERSARIAL_SETTINGS if key in chosen]):
            raise ValueError(f"{option_name(unused[0])} belongs to --method fgan, not to {method}")
        shape, image = encoding.shape, encoding.is_image
        convolutional = (
            image
            and min(shape[1:]) >= SMALLEST_DCGAN_IMAGE
            and (shape[0] > 1 or max(shape[1:]) > LARGEST_MLP_IMAGE)
        )
        network = chosen.get("network", "dcgan" if convolutional else "mlp")
        require_choice("network", network, ("mlp", "dcgan"))
        if network == "dcgan":
            width, batch_size, penalty_weight, critic_pace = 32, 64, 1.0, 1
        elif image:
            width, batch_size, penalty_weight, critic_pace = 512, 128, 4.0, 2
        else:
            width, batch_size, penalty_weight, critic_pace = 128, 256, 0.05, 10
        penalty = chosen.get("penalty", default_penalty(chosen.get("divergence", "gan")))
        require_choice("penalty", penalty, (*PENALTIES, "none"))
        if penalty == "wgan_gp":
            penalty_weight = 10.0 if image else 0.1
        # A fast generator jitters about a table's clusters, and its average makes them too narrow.
        lr = chosen.get("lr", 1e-3 if image or method != "fgan" else 3e-4)
        defaults = {
            "network": network,
            "width": width,
            "batch_size": batch_size,
            "latent": 20 if method == "vae" else 100 if image else min(100, 8 + 2 * shape[0]),
            "lr": lr,
            "critic_lr": critic_pace * lr,
            "penalty": penalty,
            "penalty_weight": penalty_weight,
            "update": "alternating" if chosen.get("critic_steps", 1) > 1 else "single-step",
        }
        return cls(**{**defaults, **chosen})


def option_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")
