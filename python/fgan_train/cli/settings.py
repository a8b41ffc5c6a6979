"""The settings of `fgan train`, and the defaults that suit each kind of data."""

from collections.abc import Callable
from dataclasses import MISSING, asdict, dataclass, field, fields
from inspect import Parameter, signature
from typing import Annotated, Any, get_type_hints

from typer import Option

import fgan_ops

from .._common.checks import require_choice
from ..data.column_laws import TableEncoding
from ..data.encoding import Encoding
from ..networks import SMALLEST_DCGAN_IMAGE
from ..training.adversarial import Trainer
from ..training.base_trainer import BaseTrainer
from ..training.penalties import PENALTIES, default_penalty, fades_by_default
from .options import DIVERGENCE_HELP, LARGEST_SEED

LARGEST_MLP_IMAGE = 32
LARGEST_IMAGE = 4096
TRAINER_DEFAULTS = {
    name: parameter.default
    for trainer in (BaseTrainer, Trainer)
    for name, parameter in signature(trainer).parameters.items()
}


def _setting(help: str, default: Any = MISSING, **option: Any) -> Any:
    """A field of run.json that is also an option. Without a default, it depends on the data."""
    if default is not MISSING and default:
        help += f" By default {default}."
    return field(default=default, metadata={"help": help, **option})


@dataclass(kw_only=True)
class Settings:
    """Everything that decides a run's result. A setting named as a trainer's option is that one."""

    method: str = _setting("fgan, mmd, energy or vae.", "fgan")
    divergence: str = _setting(DIVERGENCE_HELP, TRAINER_DEFAULTS["divergence"])
    update: str = _setting("single-step or alternating.", TRAINER_DEFAULTS["update"])
    critic_steps: int = _setting(
        "For each generator step.", TRAINER_DEFAULTS["critic_steps"], min=1
    )
    mode: str | None = _setting("minimax or non_saturating.", None)
    critic_loss: str | None = _setting("own, or gan with weights.", None)
    penalty: str = _setting(f"{', '.join(PENALTIES)} or none.")
    penalty_weight: float = _setting("Of the gradient penalty, which then does not fade.")
    adaptive: bool = _setting("Fade the penalty where the data has finer detail.", False)
    conditional: bool = _setting("On the labels.", TRAINER_DEFAULTS["conditional"])
    network: str = _setting("mlp, dcgan or residual; by default by the data.")
    calibrate: bool = _setting("Give each column of the samples the table's own shares.", False)
    width: int = _setting("Of the networks.", min=1, max=2**20)
    latent: int = _setting("Latent dimensions.", min=1, max=2**20)
    size: int | None = _setting("Side that a folder's images get.", None, min=1, max=LARGEST_IMAGE)
    batch_size: int = _setting("For each process.", min=2)
    lr: float = _setting("Adam's learning rate.")
    critic_lr: float = _setting("The critic's learning rate.")
    critic_decay: float = _setting("The critic's weight decay.", TRAINER_DEFAULTS["critic_decay"])
    seed: int = _setting(
        "The same seed gives the same run.", TRAINER_DEFAULTS["seed"], min=0, max=LARGEST_SEED
    )

    def options_of(self, trainer: type[BaseTrainer]) -> dict[str, Any]:
        names = {*signature(BaseTrainer).parameters, *signature(trainer).parameters}
        options = {name: value for name, value in asdict(self).items() if name in names}
        return options | ({"penalty": None} if options.get("penalty") == "none" else {})

    def __post_init__(self) -> None:
        """People edit run.json."""
        for name, kind in get_type_hints(Settings).items():
            if not isinstance(value := getattr(self, name), int | float if kind is float else kind):
                raise TypeError(f"{name} cannot be {value!r}")

    @classmethod
    def for_data(cls, encoding: Encoding, rows: int, chosen: dict[str, Any]) -> "Settings":
        method = chosen.get("method", cls.method)
        require_choice("method", method, ("fgan", "mmd", "energy", "vae"))
        adversarial = signature(Trainer).parameters.keys() - signature(BaseTrainer).parameters
        if method != "fgan" and (unused := [name for name in chosen if name in adversarial]):
            raise ValueError(f"{option_name(unused[0])} belongs to --method fgan, not to {method}")
        shape, image = encoding.shape, encoding.is_image
        convolutional = (
            image
            and min(shape[1:]) >= SMALLEST_DCGAN_IMAGE
            and (shape[0] > 1 or max(shape[1:]) > LARGEST_MLP_IMAGE)
        )
        by_column = isinstance(encoding, TableEncoding)
        plain = "residual" if by_column and method == "fgan" else "mlp"
        network = chosen.get("network", "dcgan" if convolutional else plain)
        require_choice("network", network, ("mlp", "dcgan", "residual"))
        if not by_column and (network == "residual" or chosen.get("calibrate")):
            raise ValueError("--network residual and --calibrate are for tables")
        if network == "dcgan":
            width, batch_size, penalty_weight, critic_pace = 32, 64, 1.0, 1
        elif network == "residual":
            # A sharp critic would learn a short, wide table by heart.
            penalty_weight = min(max(0.01, 15 * shape[0] / rows), 1.0)
            width, batch_size, critic_pace = 128, 384, 2
        elif image:
            width, batch_size, penalty_weight, critic_pace = 512, 128, 4.0, 2
        else:
            width, batch_size, penalty_weight, critic_pace = 128, 256, 0.05, 10
        divergence = fgan_ops.get_divergence(chosen.get("divergence", cls.divergence))
        penalty = chosen.get("penalty", default_penalty(divergence.name))
        fades = fades_by_default(divergence, None if penalty == "none" else penalty)
        require_choice("penalty", penalty, (*PENALTIES, "none"))
        if penalty == "wgan_gp":
            penalty_weight = 10.0 if image else 0.1
        # A fast generator jitters about a table's clusters, and its average makes them too narrow.
        lr = chosen.get("lr", 3e-4 if (network, method, image) == ("mlp", "fgan", False) else 1e-3)
        latent = 100 if image else min(100, 8 + 2 * shape[0])
        latent = max(latent, shape[0]) if network == "residual" else latent
        defaults = {
            "network": network,
            "width": width,
            "batch_size": batch_size,
            "latent": 20 if method == "vae" else latent,
            # Another divergence is chosen for what it drops or covers, which this would undo.
            "calibrate": by_column and str(divergence) == cls.divergence,
            "lr": lr,
            "critic_lr": critic_pace * lr,
            "penalty": penalty,
            "penalty_weight": penalty_weight,
            "adaptive": fades and method == "fgan" and "penalty_weight" not in chosen,
            "update": "alternating" if chosen.get("critic_steps", 1) > 1 else cls.update,
        }
        return cls(**{**defaults, **chosen})


def option_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def with_settings_as_options(command: Any) -> Callable[..., None]:
    """Shows typer each setting in place of the command's `**settings`. One left out is None."""
    *parameters, _ = signature(command).parameters.values()
    for setting in fields(Settings):
        option = Option(**setting.metadata)
        kind = Annotated[setting.type | None, option]  # type: ignore[name-defined]
        parameters.append(
            Parameter(setting.name, Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        )
    command.__signature__ = signature(command).replace(parameters=parameters)
    return command
