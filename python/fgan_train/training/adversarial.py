"""The f-GAN trainer: variational divergence minimisation, single-step or alternating."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn

import fgan_ops

from .._common.checks import require_choice, require_positive
from .._common.seeding import stratified
from ..measures.divergence import is_f_divergence
from ..networks import treats_samples_alone
from .base_trainer import BaseTrainer, Found, Parameters
from .gradients import Metrics, gradients
from .penalties import (
    PENALTIES,
    default_penalty,
    fades_by_default,
    gradient_penalty,
    largest_harmless_weight,
    twice_differentiable,
)

Logits = list[Tensor]
LOG_RATIO_RANGE = (math.log(0.1), math.log(20))
LOWEST_LOG_RATIO = -30.0
FEW_LATENTS = 16  # In more dimensions, spreading each one evenly removes little noise.
# A gradient this small is nothing to the critic, yet carries the generator's through it.
CARRIER = 2.0**-50


class Trainer(BaseTrainer):
    """Trains `generator` against `critic`, which returns a tensor of logits or a list of them.

    Args:
        update: "single-step" moves both networks from one batch, at the same parameters.
            "alternating" moves the critic on every batch, and then the generator on every
            `critic_steps`-th.
        mode: the generator's, "minimax" or "non_saturating"; by default the divergence's own.
        critic_loss: "own" trains the critic under `divergence`. "gan" trains it under `gan`,
            which cannot run away, and weights the generator's gradient by the divergence,
            with the density ratio clipped and the weights normalised. By default "gan"
            wherever the divergence has a log ratio.
        critic_lr: the critic's learning rate; by default twice the generator's.
        critic_decay: the critic's decoupled weight decay, which keeps its units from dying.
        penalty: "r1", "r2", "r1+r2", "roth", "wgan_gp" or None. "auto" is "wgan_gp" for
            `wasserstein` and "r1" for the rest.
        penalty_weight: gamma of R1, R2 and Roth's penalty, or lambda of WGAN-GP; by default 1.
        adaptive: fade the penalty and the decay where a batch resolves finer detail than they
            would blur. By default true for a divergence with a log ratio, unless
            `penalty_weight` is given or the penalty is None or "wgan_gp".
        penalty_every: apply the penalty on every so many steps, that many times as strongly.
        independent_samples: a promise that the critic treats each sample by itself (no batch
            normalisation), which saves work. By default the critic's attribute of that name,
            or else true for a Sequential of torch's layers that do so.
        **options: those of `BaseTrainer`.
    """

    def __init__(
        self,
        generator: nn.Module,
        critic: nn.Module,
        latent: int | Sequence[int] = 100,
        divergence: str | fgan_ops.Divergence = "gan",
        *,
        update: Literal["single-step", "alternating"] = "single-step",
        critic_steps: int = 1,
        mode: str | None = None,
        critic_loss: Literal["own", "gan"] | None = None,
        critic_lr: float | None = None,
        critic_decay: float = 0.05,
        penalty: str | None = "auto",
        penalty_weight: float | None = None,
        penalty_every: int = 4,
        adaptive: bool | None = None,
        independent_samples: bool | None = None,
        **options: Any,
    ) -> None:
        self.divergence = fgan_ops.get_divergence(divergence)
        name, has_ratio = self.divergence.name, self.divergence.has_log_ratio
        require_choice("update", update, ("single-step", "alternating"))
        require_choice("mode", mode, (None, "minimax", "non_saturating"))
        require_choice("critic_loss", critic_loss, (None, "own", "gan"))
        require_choice("penalty", penalty, (*PENALTIES, "auto", None))
        require_positive(lr=options.get("lr"), critic_lr=critic_lr, penalty_weight=penalty_weight)
        require_positive(critic_steps=critic_steps, penalty_every=penalty_every)
        if not 0 <= critic_decay < math.inf:
            raise ValueError(f"critic_decay must be at least 0 and finite, not {critic_decay}")
        if critic_steps > 1 and update != "alternating":
            raise ValueError("more than one critic step needs the alternating update")
        if not has_ratio and (critic_loss == "gan" or penalty == "roth"):
            raise ValueError(f"a gan critic and Roth's penalty need a log ratio; {name} has none")
        self.penalty = default_penalty(name) if penalty == "auto" else penalty
        if adaptive is None:
            adaptive = penalty_weight is None and fades_by_default(self.divergence, self.penalty)
        elif adaptive and self.penalty is None:
            raise ValueError("adaptive needs a penalty to fade")
        super().__init__({"generator": generator, "critic": critic}, latent, **options)

        self.critic, self.update, self.critic_steps = critic, update, critic_steps
        self.mode: Any = mode or self.divergence.default_mode
        self.weighted = critic_loss == "gan" if critic_loss else has_ratio and name != "gan"
        self.critic_divergence = "gan" if self.weighted else str(self.divergence)
        self.penalty_weight, self.penalty_every = penalty_weight or 1.0, penalty_every
        self.adaptive = adaptive
        if independent_samples is None:
            independent_samples = treats_samples_alone(critic)
        self.independent_samples = independent_samples
        if "critic" not in (options.get("optimizers") or ()):
            group = self.optimizers["critic"].param_groups[0]
            group.update(lr=critic_lr or 2 * self.lr, decoupled_weight_decay=True)
            group["fading_decay" if adaptive else "weight_decay"] = critic_decay

    def _variant(self) -> tuple[bool, bool]:
        """Whether this step applies the penalty, and whether it moves the generator."""
        penalised = self.penalty is not None and self.steps % self.penalty_every == 0
        return penalised, (self.steps + 1) % self.critic_steps == 0

    def _training_latents(self, count: int) -> Tensor:
        """A few fakes carry most of a weighted gradient, so chance must not decide how many."""
        if not (self.weighted and self.adaptive and self.latent.numel() <= FEW_LATENTS):
            return super()._training_latents(count)
        shares = stratified(count, *self.latent, device=self.device)
        latents = torch.special.ndtri(shares) if self.prior == "normal" else 2 * shares - 1
        return latents.to(self.dtype)

    def _learn(self, real: Tensor, labels: Tensor | None, latents: Tensor) -> Metrics:
        penalised, moves_generator = self._variant()
        inputs = real, labels, latents
        if penalised and self.adaptive:
            self.ranks.agree_on_rows(len(real))
        with twice_differentiable(self.critic) if penalised else nullcontext():
            if self.update == "single-step":
                metrics = self._descend(("generator", "critic"), self._of_both, *inputs, penalised)
            else:
                metrics = self._descend(("critic",), self._of_critic, *inputs, penalised)
        if "strength" in metrics:
            self._decay_critic(metrics.pop("strength") * (1 - metrics["skipped"]))
        if self.update == "alternating" and moves_generator:
            later = self._descend(("generator",), self._of_generator, *inputs)
            metrics |= later | {"skipped": metrics["skipped"].maximum(later["skipped"])}
        elif self.extra_loss is not None and self.update == "alternating":
            metrics["extra_loss"] = torch.full_like(metrics["skipped"], math.nan)
        return metrics

    @torch.no_grad()
    def _decay_critic(self, strength: Tensor) -> None:
        """Adam takes its own decay as a number, which could not follow a value on the device."""
        for group in self.optimizers["critic"].param_groups:
            moved = [p for p in group["params"] if p.requires_grad]
            if moved and (decay := group.get("fading_decay")):
                torch._foreach_mul_(moved, 1 - group["lr"] * decay * self.penalty_every * strength)

    def _of_both(
        self,
        parameters: Parameters,
        real: Tensor,
        labels: Tensor | None,
        latents: Tensor,
        penalised: bool,
    ) -> Found:
        """Both networks' gradients, in as few passes through the critic as are exact."""
        fake = self._generate(real, labels, latents)
        seen = fake.detach().requires_grad_()
        real_logits, fake_logits = self._judge(real, seen, labels)
        loss, metrics = self._critic_loss(real, seen, labels, real_logits, fake_logits, penalised)
        if self.mode == "minimax" and not self.weighted:
            *of_critic, pull = gradients([loss], [*parameters[1], seen])
            pull = -pull
        elif self._has_one_logit(fake_logits, len(fake)):
            # Both gradients of a sample are multiples of its one logit's (Shen et al., 2021).
            (logits,), (probe, copies) = fake_logits, self._probe(fake_logits)
            *of_critic, pull, carried, slopes = gradients(
                [loss, probe, logits],
                [*parameters[1], seen, logits, *copies],
                [None, None, torch.full_like(logits, CARRIER)],
            )
            ratio = self._wanted(slopes, logits).to(fake.dtype) / carried
            pull = pull * ratio.view(-1, *[1] * (fake.dim() - 1))
        else:
            slopes = self._generator_slopes(fake_logits)
            (pull,) = gradients(fake_logits, [seen], slopes, again=True)
            of_critic = gradients([loss], parameters[1])
        extra = self._extra_losses(fake, real, labels)
        of_generator = gradients([fake, *extra.values()], parameters[0], [pull, None])
        return [of_generator, of_critic], sum(extra.values(), loss), metrics | extra

    def _of_critic(
        self,
        parameters: Parameters,
        real: Tensor,
        labels: Tensor | None,
        latents: Tensor,
        penalised: bool,
    ) -> Found:
        with torch.no_grad():
            fake = self._generate(real, labels, latents)
        logits = self._judge(real, fake, labels)
        loss, metrics = self._critic_loss(real, fake, labels, *logits, penalised)
        return [gradients([loss], parameters[0])], loss, metrics

    def _of_generator(
        self, parameters: Parameters, real: Tensor, labels: Tensor | None, latents: Tensor
    ) -> Found:
        fake = self._generate(real, labels, latents)
        logits, extra = self._logits(fake, labels), self._extra_losses(fake, real, labels)
        slopes = [*self._generator_slopes(logits), None]
        found = gradients([*logits, *extra.values()], parameters[0], slopes)
        return [found], sum(extra.values(), fake.new_zeros(())), extra

    def _critic_loss(
        self,
        real: Tensor,
        fake: Tensor,
        labels: Tensor | None,
        real_logits: Logits,
        fake_logits: Logits,
        penalised: bool,
    ) -> tuple[Tensor, Metrics]:
        def score(samples: Tensor) -> Tensor:
            logits = self._logits(samples, labels)
            return torch.stack([x.reshape(len(samples), -1).mean(1) for x in logits]).sum(0)

        loss = fgan_ops.conjugate_loss(real_logits, fake_logits, self.critic_divergence)
        stats = fgan_ops.critic_stats(real_logits, fake_logits, self.critic_divergence)
        metrics = {**stats._asdict(), "penalty": torch.zeros_like(stats.objective)}
        metrics["divergence"] = self._estimate(real_logits, fake_logits, stats.objective)
        if not (penalised and self.penalty):
            return loss, metrics
        penalty = gradient_penalty(self.penalty, score, real, fake, self.critic_divergence)
        metrics["penalty"] = self.penalty_weight * self.penalty_every * penalty
        if self.adaptive:
            allowed = largest_harmless_weight(real, fake.detach(), self._average.steps, self.ranks)
            metrics["strength"] = (allowed / self.penalty_weight).clamp_max(1)
            metrics["penalty"] = metrics["penalty"] * metrics["strength"]
        return loss + metrics["penalty"], metrics

    def _estimate(self, real_logits: Logits, fake_logits: Logits, objective: Tensor) -> Tensor:
        """The bound on the divergence named, averaged over a list of logits."""
        if self.weighted:
            real, fake = ([x.detach() for x in side] for side in (real_logits, fake_logits))
            named = str(self.divergence)
            objective = -fgan_ops.conjugate_loss(real, fake, named, critic_divergence="gan")
        if not is_f_divergence(self.divergence):
            return torch.full_like(objective, math.nan)
        return objective / len(real_logits) if len(real_logits) > 1 else objective

    def _has_one_logit(self, logits: Logits, count: int) -> bool:
        alone = self.independent_samples and len(logits) == 1 and logits[0].numel() == count
        return alone and logits[0].dtype != torch.float16  # In which the carrier would vanish.

    def _generator_slopes(self, logits: Logits) -> Logits:
        """The gradient of the generator's loss in the logits."""
        probe, copies = self._probe(logits)
        return list(map(self._wanted, gradients([probe], copies), logits))

    def _probe(self, logits: Logits) -> tuple[Tensor, Logits]:
        """The generator's loss, on copies of the logits that lead back to no network."""
        copies = [self._clipped(x.detach()) if self.weighted else x.detach() for x in logits]
        loss = fgan_ops.generator_loss(
            [x.requires_grad_() for x in copies],
            str(self.divergence),
            mode=self.mode,
            critic_divergence="gan" if self.weighted else None,
        )
        return loss, copies

    def _clipped(self, logits: Tensor) -> Tensor:
        """A `gan` critic's log ratios, clipped in one way or two, along a new first axis."""
        log_ratio = logits.to(self.dtype).unsqueeze(0)
        # True ratios average 1 under the generator; a winning critic's would all be clipped.
        log_ratio = log_ratio - self.ranks.log_mean_exp(log_ratio)
        clipped = log_ratio.clamp(*LOG_RATIO_RANGE)
        if not self.adaptive:
            return clipped
        # A sharp critic finds gaps in the data, where clipping must not raise a weight.
        return torch.cat([clipped, log_ratio.clamp(LOWEST_LOG_RATIO, LOG_RATIO_RANGE[1])])

    def _wanted(self, slopes: Tensor, logits: Tensor) -> Tensor:
        """From the probe's slopes. As weights, they are scaled to mean 1 over all ranks."""
        if not self.weighted:
            return slopes
        weakest = slopes.amax(0)  # They are negative.
        return (weakest / self.ranks.mean(weakest.mean()) / -logits.numel()).to(logits.dtype)

    def _judge(self, real: Tensor, fake: Tensor, labels: Tensor | None) -> tuple[Logits, Logits]:
        if not self.independent_samples:
            return self._logits(real, labels), self._logits(fake, labels)
        both_labels = None if labels is None else torch.cat([labels, labels])
        both = self._logits(torch.cat([real, fake]), both_labels)
        halves = [x.split_with_sizes([len(real), len(fake)]) for x in both]
        return [half[0] for half in halves], [half[1] for half in halves]

    def _logits(self, samples: Tensor, labels: Tensor | None) -> Logits:
        logits = self._run(self.critic, samples, labels)
        return [logits] if isinstance(logits, Tensor) else list(logits)
