"""The losses as a module, in the calling shape of pix2pix and BasicSR."""

import torch
from torch import Tensor, nn

from .divergences import Divergence, get_divergence, number
from .losses import Side, conjugate_loss, generator_loss

# For these, the critic's loss on a real target is also the generator's loss.
_SHARED_REAL_LOSS = ("gan", "least_squares", "wasserstein")


class GANLoss(nn.Module):
    """Called as `(logits, target_is_real, is_disc=None)`.

    A real target with `is_disc=False` gives `generator_loss`, which has no label. Anything else
    gives one side of `conjugate_loss`.
    """

    def __init__(
        self,
        divergence: str | Divergence = "gan",
        *,
        real_label: float = 1.0,
        fake_label: float = 0.0,
    ) -> None:
        super().__init__()
        self.divergence = str(get_divergence(divergence))
        self.real_label = number(real_label, "real_label")
        self.fake_label = number(fake_label, "fake_label")
        # Has the op check the labels now rather than at the first step.
        nothing = torch.empty(0, device="cpu")
        conjugate_loss(nothing, None, divergence, real_label=real_label, fake_label=fake_label)

    def forward(self, logits: Side, target_is_real: bool, is_disc: bool | None = None) -> Tensor:
        if type(target_is_real) is not bool and (
            isinstance(target_is_real, Tensor) or target_is_real not in (0, 1)
        ):
            raise TypeError(
                f"target_is_real must be True or False, got {type(target_is_real).__name__}"
            )
        if not target_is_real:
            return conjugate_loss(None, logits, self.divergence, fake_label=self.fake_label)
        if is_disc is None:
            if self.divergence not in _SHARED_REAL_LOSS:
                raise ValueError(
                    f"under '{self.divergence}' the critic and the generator have different losses "
                    "for a real target: pass is_disc=True or is_disc=False"
                )
        elif not is_disc:
            return generator_loss(logits, self.divergence)
        return conjugate_loss(logits, None, self.divergence, real_label=self.real_label)

    def extra_repr(self) -> str:
        return f"{self.divergence!r}, real_label={self.real_label}, fake_label={self.fake_label}"
