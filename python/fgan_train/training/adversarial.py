"""The f-GAN trainer: variational divergence minimisation, single-step or alternating."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

import fgan_ops

from .._common.checks import require_choice, require_positive
from .base_trainer import BaseTrainer
from .cuda_graphs import Metrics
from .penalties import PENALTIES, default_penalty, gradient_penalty

Logits = list[Tensor]
LOG_RATIO_RANGE = (math.log(0.1), math.log(20))
# A gradient this much smaller than the generator's is nothing to the critic, yet can carry it.
CARRIER = 2.0**-40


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
        penalty_weight: gamma of R1, R2 and Roth's penalty, or lambda of WGAN-GP.
        penalty_every: apply the penalty on every so many steps, that many times as strongly.
        independent_samples: a promise that the critic treats each sample by itself (no batch
            normalisation), which saves work. By default the critic's attribute of that name.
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
        penalty_weight: float = 1.0,
        penalty_every: int = 4,
        independent_samples: bool | None = None,
        **options: Any,
    ) -> None:
        self.divergence = fgan_ops.get_divergence(divergence)
        name, has_ratio = self.divergence.name, self.divergence.has_log_ratio
        require_choice("update", update, ("single-step", "alternating"))
        require_choice("mode", mode, (None, "minimax", "non_saturating"))
        require_choice("critic_loss", critic_loss, (None, "own", "gan"))
        require_choice("penalty", penalty, (*PENALTIES, "auto", None))
        require_positive(critic_lr=critic_lr, penalty_weight=penalty_weight)
        require_positive(critic_steps=critic_steps, penalty_every=penalty_every)
        if not 0 <= critic_decay < math.inf:
            raise ValueError(f"critic_decay must be at least 0 and finite, not {critic_decay}")
        if critic_steps > 1 and update != "alternating":
            raise ValueError("more than one critic step needs the alternating update")
        if not has_ratio and (critic_loss == "gan" or penalty == "roth"):
            raise ValueError(f"a gan critic and Roth's penalty need a log ratio; {name} has none")
        super().__init__({"generator": generator, "critic": critic}, latent, **options)
        critic_group = self.optimizers["critic"].param_groups[0]
        critic_group["lr"] = 2 * critic_group["lr"] if critic_lr is None else critic_lr
        critic_group.update(weight_decay=critic_decay, decoupled_weight_decay=True)

        self.critic, self.update, self.critic_steps = critic, update, critic_steps
        self.mode: Any = mode or self.divergence.default_mode
        self.weighted = critic_loss == "gan" if critic_loss else has_ratio and name != "gan"
        self.critic_divergence = "gan" if self.weighted else self.divergence
        self.penalty = default_penalty(name) if penalty == "auto" else penalty
        self.penalty_weight, self.penalty_every = penalty_weight, penalty_every
        if independent_samples is None:
            independent_samples = bool(getattr(critic, "independent_samples", False))
        self.independent_samples = independent_samples

    def _variant(self) -> tuple[bool, bool]:
        """Whether this step applies the penalty, and whether it moves the generator."""
        penalised = self.penalty is not None and self.steps % self.penalty_every == 0
        return penalised, (self.steps + 1) % self.critic_steps == 0

    def _learn(self, real: Tensor, labels: Tensor | None, latents: Tensor) -> Metrics:
        if self.update == "single-step":
            return self._descend(
                ("generator", "critic"), lambda: self._joint_objective(real, labels, latents)
            )
        _, moves_generator = self._variant()

        def critic_objective() -> tuple[Tensor, Metrics]:
            with torch.no_grad():
                fake = self._generate(real, labels, latents)
            return self._critic_objective(real, fake, labels, *self._judge(real, fake, labels))

        def generator_objective() -> tuple[Tensor, Metrics]:
            logits = self._logits(self._generate(real, labels, latents), labels)
            return self._generator_objective(logits), {}

        metrics = self._descend(("critic",), critic_objective)
        if moves_generator:
            skipped = self._descend(("generator",), generator_objective)["skipped"]
            metrics["skipped"] = metrics["skipped"].maximum(skipped)
        return metrics

    def _joint_objective(
        self, real: Tensor, labels: Tensor | None, latents: Tensor
    ) -> tuple[Tensor, Metrics]:
        """The critic's loss, hooked so that what flows on past `fake` is the generator's own."""
        fake = self._generate(real, labels, latents)
        zero_sum = self.mode == "minimax" and not self.weighted
        # A critic that mixes samples gets a copy, so its own pass can stop at its first layer.
        seen = fake if zero_sum or self.independent_samples else fake.detach().requires_grad_()
        real_logits, fake_logits = self._judge(real, seen, labels, eager=not zero_sum)
        loss, metrics = self._critic_objective(real, fake, labels, real_logits, fake_logits)
        if zero_sum:
            fake.register_hook(torch.neg)
            return loss, metrics

        generator_loss = self._generator_objective(fake_logits)
        if self.independent_samples and sum(map(torch.numel, fake_logits)) == len(fake):
            # Both gradients of a sample are multiples of its one logit's (Shen et al., 2021).
            (logits,) = fake_logits
            (wanted,) = torch.autograd.grad(generator_loss, logits)
            critic_term = fgan_ops.conjugate_loss(None, logits, self.critic_divergence)
            (own,) = torch.autograd.grad(critic_term, logits)
            floor = (CARRIER * wanted.abs()).clamp_min(CARRIER**2)
            carried = torch.where(own.abs() > floor, own, floor)
            ratio = (wanted.to(fake.dtype) / carried).view(-1, *[1] * (fake.dim() - 1))
            logits.register_hook(lambda _: carried)
            fake.register_hook(lambda gradient: gradient * ratio)
        else:
            (wanted,) = torch.autograd.grad(generator_loss, seen, retain_graph=True)
            fake.register_hook(lambda _: wanted)
            loss = loss + 0 * fake.sum()  # Leads the backward pass to the hook.
        return loss, metrics

    def _critic_objective(
        self,
        real: Tensor,
        fake: Tensor,
        labels: Tensor | None,
        real_logits: Logits,
        fake_logits: Logits,
    ) -> tuple[Tensor, Metrics]:
        def score(samples: Tensor) -> Tensor:
            logits = self._logits(samples, labels, eager=True)
            return torch.stack([x.reshape(len(samples), -1).mean(1) for x in logits]).sum(0)

        loss = fgan_ops.conjugate_loss(real_logits, fake_logits, self.critic_divergence)
        stats = fgan_ops.critic_stats(real_logits, fake_logits, self.critic_divergence)
        penalty = torch.zeros_like(loss)
        if self.penalty and self._variant()[0]:
            penalty = gradient_penalty(self.penalty, score, real, fake, self.critic_divergence)
            penalty = self.penalty_weight * self.penalty_every * penalty
        return loss + penalty, {**stats._asdict(), "penalty": penalty}

    def _generator_objective(self, logits: Logits) -> Tensor:
        if not self.weighted:
            return fgan_ops.generator_loss(logits, self.divergence, mode=self.mode)
        return -torch.stack([(self._weights(x) * x).mean() for x in logits]).sum()

    def _weights(self, logits: Tensor) -> Tensor:
        """The divergence's pull on each fake, from a `gan` critic, with mean 1 over all ranks."""
        log_ratio = logits.detach().to(self.dtype)
        # True ratios average 1 under the generator; a winning critic's would all be clipped.
        log_ratio = log_ratio - self.ranks.log_mean_exp(log_ratio)
        log_ratio = log_ratio.clamp(*LOG_RATIO_RANGE).requires_grad_()
        loss = fgan_ops.generator_loss(
            log_ratio, self.divergence, mode=self.mode, critic_divergence="gan"
        )
        (pull,) = torch.autograd.grad(loss, log_ratio)
        return pull / self.ranks.mean(pull.mean())

    def _judge(
        self, real: Tensor, fake: Tensor, labels: Tensor | None, *, eager: bool = False
    ) -> tuple[Logits, Logits]:
        if not self.independent_samples:
            return self._logits(real, labels), self._logits(fake, labels, eager=eager)
        both_labels = None if labels is None else torch.cat([labels, labels])
        both = self._logits(torch.cat([real, fake]), both_labels, eager=eager)
        return [x[: len(real)] for x in both], [x[len(real) :] for x in both]

    def _logits(self, samples: Tensor, labels: Tensor | None, *, eager: bool = False) -> Logits:
        logits = self._run(self.critic, samples, labels, eager=eager)
        return [logits] if isinstance(logits, Tensor) else list(logits)
