"""What every way of learning a sampler shares: a guarded update, an average, and its state."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._common.checks import require_choice, require_positive
from .._common.devices import resolve_device, to_device
from .._common.seeding import seeded
from . import loop
from .batches import Data, Position
from .cuda_graphs import Metrics, StepGraphs
from .processes import Ranks
from .run_folder import RunFolder

Objective = Callable[[], tuple[Tensor, Metrics]]
SAMPLING_BATCH = 256


class BaseTrainer(ABC):
    """Trains `networks`, one of which is the "generator". Subclasses say what a step minimises.

    Args:
        latent: the size or shape of one latent vector.
        prior: latents are standard "normal", or "uniform" on (-1, 1).
        conditional: every network is called with the batch's labels as a second argument.
        lr, betas: Adam's. `optimizers` holds one for each network.
        clip: the largest gradient norm of a network; None for no clipping.
        average: the decay of `averaged`, the moving average of the generator; 0 for none.
        device: by default the GPU if one works.
        autocast: run the networks in bfloat16. Weights and losses keep their precision.
        compile: run the networks through `torch.compile`.
        cuda_graph: replay each step as one CUDA graph.
        seed: decides the latents, the order of the data and any dropout.
    """

    def __init__(
        self,
        networks: dict[str, nn.Module],
        latent: int | Sequence[int],
        *,
        prior: Literal["normal", "uniform"] = "normal",
        conditional: bool = False,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.5, 0.99),
        clip: float | None = 10.0,
        average: float = 0.999,
        device: str | torch.device | None = None,
        autocast: bool = False,
        compile: bool = False,
        cuda_graph: bool = False,
        seed: int = 0,
    ) -> None:
        require_choice("prior", prior, ("normal", "uniform"))
        require_positive(lr=lr, clip=clip)
        if not 0 <= average < 1:
            raise ValueError(f"average must be at least 0 and below 1, not {average}")
        self.device = resolve_device(device)
        self.ranks = Ranks(self.device)
        if cuda_graph and (self.device.type != "cuda" or self.ranks.count > 1):
            raise ValueError("cuda_graph needs a CUDA device and a single process")
        self.latent = torch.Size(latent if isinstance(latent, Iterable) else [latent])
        self.prior, self.conditional, self.clip, self.average = prior, conditional, clip, average
        self.autocast, self.compile, self.cuda_graph = autocast, compile, cuda_graph
        self.seed = seed

        self.networks = nn.ModuleDict(networks).to(self.device).train()
        self.ranks.copy_from_first(self.networks)
        self.generator = networks["generator"]
        self.averaged = _copy(self.generator).eval().requires_grad_(False)
        self.dtype = next(self.networks.parameters()).dtype
        self.optimizers = {
            name: torch.optim.Adam(net.parameters(), lr, betas, fused=True)
            for name, net in networks.items()
        }
        self.steps = 0
        self.position = Position()
        # One count a network: an alternating critic can move while its generator never does.
        self._skipped_in_a_row = {name: torch.zeros((), device=self.device) for name in networks}
        self._averaged_steps = torch.zeros((), device=self.device)
        self._compiled: dict[nn.Module, Callable[..., Any]] = {}
        self._parallel: dict[tuple[str, ...], DistributedDataParallel] = {}
        self._graphs: StepGraphs | None = None

    def step(
        self, real: Tensor, labels: Tensor | None = None, latents: Tensor | None = None
    ) -> Metrics:
        """Learn from one batch. Returns 0-dim tensors and reads nothing back from the device.

        An update whose loss or gradient is not finite is left out, and sets "skipped" to 1.
        """
        real = torch.as_tensor(real)
        if not real.is_floating_point():
            raise TypeError(f"samples must be floating point, not {real.dtype}; scale them first")
        real = to_device(real.detach(), self.device).to(self.dtype)
        latents = None if latents is None else to_device(latents, self.device).to(self.dtype)
        inputs = real, self._checked_labels(labels, len(real)), latents
        with (
            torch.enable_grad(),
            torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext(),
            seeded("step", self.seed, self.steps, self.ranks.rank, device=self.device),
        ):
            if self.cuda_graph:
                self._graphs = self._graphs or StepGraphs()
                optimizers = self.optimizers.values()
                metrics = self._graphs.run(self._step, self._variant(), inputs, optimizers)
            else:
                metrics = self._step(*inputs)
        self.steps += 1
        return metrics

    def fit(
        self,
        data: Data,
        steps: int,
        *,
        batch_size: int = 128,
        out: str | Path | None = None,
        resume: bool = False,
        log_every: int = 100,
        checkpoint_seconds: float = 30.0,
        on_checkpoint: Callable[[], None] | None = None,
        progress: bool = True,
    ) -> list[dict[str, float]]:
        """Train until `steps` batches have been seen in all. Returns the new rows of the log.

        With `out`, a checkpoint and a log are kept in that folder, and `resume` continues from
        them. `batch_size` is for each process; a DataLoader keeps its own.
        """
        require_positive(steps=steps, batch_size=batch_size, log_every=log_every)
        if resume and out is None:
            raise ValueError("resume needs out, the folder of the run")
        folder = RunFolder(self, out, checkpoint_seconds, on_checkpoint)
        with folder.opened(resume):
            return loop.train(self, data, steps, batch_size, folder, log_every, progress)

    @torch.no_grad()
    def sample(self, count: int, labels: Tensor | None = None, *, seed: int = 0) -> Tensor:
        """Draw from the averaged generator, onto the CPU."""
        require_positive(count=count)
        labels = self._checked_labels(labels, count)
        batches = []
        with seeded("sample", seed, device=self.device):
            for start in range(0, count, SAMPLING_BATCH):
                latents = self._draw_latents(min(SAMPLING_BATCH, count - start))
                condition = () if labels is None else (labels[start : start + SAMPLING_BATCH],)
                batches.append(self.averaged(latents, *condition).cpu())
        return torch.cat(batches)

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "position": list(self.position),
            "networks": self.networks.state_dict(),
            "averaged": self.averaged.state_dict(),
            "averaged_steps": self._averaged_steps,
            "optimizers": {name: adam.state_dict() for name, adam in self.optimizers.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        try:
            self.networks.load_state_dict(state["networks"])
        except RuntimeError as error:
            raise ValueError(f"the checkpoint is of other networks. {error}") from None
        self.averaged.load_state_dict(state["averaged"])
        self._averaged_steps.copy_(state["averaged_steps"])
        for name, adam in self.optimizers.items():
            adam.load_state_dict(copy.deepcopy(state["optimizers"][name]))
        self.steps, self.position = state["steps"], Position(*state["position"])
        for count in self._skipped_in_a_row.values():
            count.zero_()
        self._graphs = None  # They point at the optimisers' old state.

    def skipped_in_a_row(self) -> int:
        """The most updates that a network has missed since its last. Waits for the device."""
        return max(map(int, self._skipped_in_a_row.values()))

    @abstractmethod
    def _learn(self, real: Tensor, labels: Tensor | None, latents: Tensor) -> Metrics:
        """Call `_descend` once or more, and return the metrics."""

    def _variant(self) -> Hashable:
        """Differs between steps that launch different work."""
        return None

    def _step(self, real: Tensor, labels: Tensor | None, latents: Tensor | None) -> Metrics:
        latents = self._draw_latents(len(real)) if latents is None else latents
        return self._learn(real, labels, latents)

    def _descend(self, names: tuple[str, ...], objective: Objective) -> Metrics:
        """Move the named networks down the gradient of `objective`, unless it is not finite."""
        statistics = [buffer for buffer in self.networks.buffers() if buffer.is_floating_point()]
        statistics_before = [buffer.clone() for buffer in statistics]
        groups = [
            [p for p in self.optimizers[name].param_groups[0]["params"] if p.requires_grad]
            for name in names
        ]
        parameters = [parameter for group in groups for parameter in group]
        for parameter in parameters:
            parameter.grad = None
        loss, metrics = objective() if self.ranks.count == 1 else self._on_ranks(names)(objective)
        loss.backward(inputs=parameters)

        with torch.no_grad():
            norms = [
                nn.utils.get_total_norm([p.grad for p in group if p.grad is not None]).float()
                for group in groups
            ]
            finite = self.ranks.mean(sum(norms, loss)).isfinite()
            skipped = (~finite).float()
            for name, norm in zip(names, norms, strict=True):
                # GradScaler's protocol: fused Adam skips and rescales on the device.
                adam: Any = self.optimizers[name]
                adam.found_inf = skipped
                adam.grad_scale = (norm / self.clip).clamp_min(1) if self.clip else None
                adam.step()
                self._skipped_in_a_row[name].add_(1).mul_(skipped)
            for buffer, before in zip(statistics, statistics_before, strict=True):
                torch.where(finite, buffer, before, out=buffer)
            if "generator" in names:
                self._update_average(1 - skipped)
        return {**{name: value.detach() for name, value in metrics.items()}, "skipped": skipped}

    def _update_average(self, taken: Tensor) -> None:
        # The window grows with the run, so the random start is forgotten early.
        seen = self._averaged_steps.add_(taken)
        weight = taken * (9 / (seen + 8).clamp_min(9)).clamp_min(1 - self.average)
        for mean, tensor in zip(_tensors(self.averaged), _tensors(self.generator), strict=True):
            if not mean.is_floating_point():
                mean.copy_(tensor)
                continue
            mean.lerp_(tensor, weight.to(mean.dtype))
            if not isinstance(mean, nn.Parameter):
                # A buffer may hold infinities, as an attention mask does, which lerp makes NaN.
                torch.where(mean.isnan(), tensor, mean, out=mean)

    def _on_ranks(self, names: tuple[str, ...]) -> DistributedDataParallel:
        if names not in self._parallel:
            phase = _Phase([self.networks[name] for name in names])
            self._parallel[names] = DistributedDataParallel(phase, find_unused_parameters=True)
        return self._parallel[names]

    def _run(
        self, network: nn.Module, inputs: Tensor, labels: Tensor | None, *, eager: bool = False
    ) -> Any:
        """Call a network. A compiled one allows a single backward pass; ask for `eager` if not."""
        call: Callable[..., Any] = network
        if self.compile and not eager:
            if network not in self._compiled:
                self._compiled[network] = torch.compile(network, dynamic=False)
            call = self._compiled[network]
        with torch.autocast(
            self.device.type, torch.bfloat16, self.autocast, cache_enabled=not self.cuda_graph
        ):
            return call(inputs) if labels is None else call(inputs, labels)

    def _generate(
        self, real: Tensor, labels: Tensor | None, latents: Tensor, network: nn.Module | None = None
    ) -> Tensor:
        fake = self._run(self.generator if network is None else network, latents, labels)
        if fake.shape[1:] != real.shape[1:]:
            raise ValueError(
                f"the generator makes samples of shape {tuple(fake.shape[1:])}, "
                f"but the data's have shape {tuple(real.shape[1:])}"
            )
        return fake.to(real.dtype)

    def _draw_latents(self, count: int) -> Tensor:
        latents = torch.empty(count, *self.latent, device=self.device, dtype=self.dtype)
        return latents.normal_() if self.prior == "normal" else latents.uniform_(-1, 1)

    def _checked_labels(self, labels: Tensor | None, count: int) -> Tensor | None:
        if not self.conditional:
            return None
        if labels is None or len(labels) != count:
            raise ValueError(f"a conditional model needs a label for each of its {count} samples")
        return to_device(torch.as_tensor(labels), self.device)


class _Phase(nn.Module):
    """Shows DDP a whole objective as one forward pass, however often it calls each network."""

    def __init__(self, networks: list[nn.Module]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)

    def forward(self, objective: Objective) -> tuple[Tensor, Metrics]:
        return objective()


def _copy(module: nn.Module) -> nn.Module:
    """`weight_norm` keeps a computed weight as an attribute, which `deepcopy` refuses."""
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    computed = {id(x): x.detach() for x in attributes if isinstance(x, Tensor) and not x.is_leaf}
    return copy.deepcopy(module, computed)


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]
