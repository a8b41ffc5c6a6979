"""What every way of learning a sampler shares: a guarded step, `fit`, `sample` and the state."""

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from .._common.checks import require_choice, require_positive
from .._common.devices import require_memory, resolve_device, to_device
from .._common.seeding import seeded
from . import loop
from .average import Average
from .batches import Data, Position, as_tensor
from .cuda_graphs import StepGraphs
from .gradients import Compiled, Gradients, Metrics
from .processes import Ranks
from .run_folder import RunFolder
from .scales import too_large, too_narrow
from .updates import Buffers, apply_gradients, restore, total_norm, trainable

Parameters = list[list[Tensor]]
# The gradients of each network's parameters, a loss that has to be finite, and the metrics.
Found = tuple[list[Gradients], Tensor, Metrics]
SAMPLING_BATCH = 256


class BaseTrainer(ABC):
    """Trains `networks`, one of which is the "generator". Subclasses say what a step minimises.

    Args:
        latent: the size or shape of one latent vector.
        prior: latents are standard "normal", or "uniform" on (-1, 1).
        conditional: every network is called with the batch's labels as a second argument.
        extra_loss: called with (fake, real, labels), and added to the generator's loss.
        optimizers: by the network's name. A network without one gets Adam with `lr` and `betas`.
        schedulers: stepped after every step, and saved with the rest.
        clip: the largest gradient norm of a network; None for no clipping.
        average: the decay of `averaged`, the moving average of the generator; 0 for none.
        device: by default the GPU if one works.
        autocast: run the networks in bfloat16. Weights and losses keep their precision.
        compile: find each step's gradients in one graph of `torch.compile`.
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
        extra_loss: Callable[[Tensor, Tensor, Any], Tensor] | None = None,
        optimizers: Mapping[str, Optimizer] | None = None,
        schedulers: Iterable[LRScheduler] = (),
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
        for name in optimizers or ():
            require_choice("a key of optimizers", name, networks)
        self.device = resolve_device(device)
        self.ranks = Ranks(self.device)
        if cuda_graph and (self.device.type != "cuda" or self.ranks.count > 1):
            raise ValueError("cuda_graph needs a CUDA device and a single process")
        self.latent = torch.Size(latent if isinstance(latent, Iterable) else [latent])
        self.prior, self.conditional, self.extra_loss = prior, conditional, extra_loss
        self.lr, self.clip, self.seed = lr, clip, seed
        self.autocast, self.cuda_graph = autocast, cuda_graph

        stateful = {"extra_loss": extra_loss} if isinstance(extra_loss, nn.Module) else {}
        self.networks = nn.ModuleDict(networks).train()
        self.networks.update(stateful)  # Saved and guarded too, but left in its own mode.
        self.networks.to(self.device)
        self.ranks.copy_from_first([*self.networks.parameters(), *self.networks.buffers()])
        self.generator = networks["generator"]
        self.dtype = next(self.networks.parameters()).dtype
        self.optimizers: dict[str, Optimizer] = {
            name: (optimizers or {}).get(name) or Adam(net.parameters(), lr, betas, fused=True)
            for name, net in networks.items()
        }
        self.schedulers = list(schedulers)
        self.steps = 0
        self.position = Position()
        self._average = Average(self.generator, average, self.device)
        self.averaged = self._average.module
        self._buffers = Buffers(self.networks)
        # One count a network: an alternating critic can move while its generator never does.
        self._skipped_in_a_row = {name: torch.zeros((), device=self.device) for name in networks}
        self._examine: Callable[..., Any] = self._examine_eagerly
        if compile:
            self._examine = Compiled(self._examine_eagerly)
        self._graphs: StepGraphs | None = None

    def step(
        self, real: Tensor, labels: Tensor | None = None, latents: Tensor | None = None
    ) -> Metrics:
        """Learn from one batch. Returns 0-dim tensors; only the first step waits for the device.

        An update whose loss or gradient is not finite is left out, and sets "skipped" to 1.
        """
        real = as_tensor("a batch", real)
        if not real.is_floating_point():
            raise TypeError(f"samples must be floating point, not {real.dtype}; scale them first")
        real = to_device(real.detach(), self.device).to(self.dtype)
        latents = None if latents is None else to_device(latents, self.device).to(self.dtype)
        inputs = real, self._checked_labels(labels, len(real)), latents
        if self.steps == 0 and real.numel():
            self._warn_of_scale(*inputs)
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
        for scheduler in self.schedulers:
            if not isinstance(scheduler, ReduceLROnPlateau):  # Its owner knows what to watch.
                scheduler.step()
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
        on_step: Callable[[Metrics], object] | None = None,
        on_checkpoint: Callable[[], object] | None = None,
        progress: bool = True,
    ) -> list[dict[str, float]]:
        """Train until `steps` batches have been seen in all. Returns the new rows of the log.

        With `out`, a checkpoint and a log are kept in that folder, and `resume` continues from
        them. `batch_size` is for each process; a DataLoader keeps its own. `on_step` gets the
        metrics of every step.
        """
        require_positive(steps=steps, batch_size=batch_size, log_every=log_every)
        if out is None and (resume or on_checkpoint):
            option = "resume" if resume else "on_checkpoint"
            raise ValueError(f"{option} needs out, the folder of the run")
        folder = RunFolder(self, out, checkpoint_seconds, on_checkpoint)
        with folder.opened(resume):
            return loop.train(self, data, steps, batch_size, folder, log_every, on_step, progress)

    @torch.no_grad()
    def sample(self, count: int, labels: Tensor | None = None, *, seed: int = 0) -> Tensor:
        """Draw from the averaged generator, onto the CPU."""
        require_positive(count=count)
        labels = self._checked_labels(labels, count)
        batches: list[Tensor] = []
        with seeded("sample", seed, device=self.device):
            for start in range(0, count, SAMPLING_BATCH):
                latents = self._draw_latents(min(SAMPLING_BATCH, count - start))
                condition = () if labels is None else (labels[start : start + SAMPLING_BATCH],)
                batches.append(self.averaged(latents, *condition).cpu())
                if start == 0:
                    require_memory(f"{count:,} samples", 2 * count * batches[0][0].nbytes)
        return torch.cat(batches)

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "position": list(self.position),
            "networks": self.networks.state_dict(),
            **self._average.state_dict(),
            "optimizers": {name: each.state_dict() for name, each in self.optimizers.items()},
            "schedulers": [scheduler.state_dict() for scheduler in self.schedulers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        schedules = copy.deepcopy(state.get("schedulers", []))
        if len(schedules) != len(self.schedulers):
            raise ValueError(
                f"the checkpoint has {len(schedules)} schedulers, and the trainer "
                f"{len(self.schedulers)}; give it the same before resuming"
            )
        for name, optimizer in self.optimizers.items():
            saved = state["optimizers"].get(name, {}).get("param_groups", [{}])[0]
            # A later torch may have added a setting, but another optimiser also lacks some.
            if optimizer.defaults.keys() - saved and saved - optimizer.param_groups[0].keys():
                kind = type(optimizer).__name__
                raise ValueError(f"the checkpoint's {name} has another optimiser than {kind}")
        try:
            self.networks.load_state_dict(state["networks"])
        except RuntimeError as error:
            raise ValueError(f"the checkpoint is of other networks. {error}") from None
        self._average.load_state_dict(state)
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(copy.deepcopy(state["optimizers"][name]))
        for scheduler, schedule in zip(self.schedulers, schedules, strict=True):
            scheduler.load_state_dict(schedule)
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

    def _warn_of_scale(self, real: Tensor, labels: Tensor | None, latents: Tensor | None) -> None:
        def generate() -> Tensor:
            with torch.no_grad(), seeded("scale", self.seed, device=self.device):
                given = self._draw_latents(len(real)) if latents is None else latents
                return self._generate(real, labels, given, self.averaged)

        if problem := too_large(real, generate) or too_narrow(real, generate):
            warnings.warn(problem, RuntimeWarning, stacklevel=3)

    def _step(self, real: Tensor, labels: Tensor | None, latents: Tensor | None) -> Metrics:
        latents = self._training_latents(len(real)) if latents is None else latents
        return self._learn(real, labels, latents)

    def _descend(self, names: tuple[str, ...], find: Callable[..., Found], *inputs: Any) -> Metrics:
        """Move the named networks by `find(their parameters, *inputs)`, unless it is not finite."""
        parameters = [trainable(self.optimizers[name]) for name in names]
        before = [buffer.clone() for buffer in self._buffers()]
        gradients, divisors, metrics = self._examine(find, parameters, *inputs)
        skipped = metrics["skipped"]
        with torch.no_grad():
            for i, name in enumerate(names):
                optimizer = self.optimizers[name]
                apply_gradients(optimizer, parameters[i], gradients[i], divisors[i], skipped)
                self._skipped_in_a_row[name].add_(skipped).mul_(skipped)
            restore(buffers := self._buffers(), before, skipped)
            self.ranks.copy_from_first(buffers)
            if "generator" in names:
                self._average.update(skipped)
        return metrics

    def _examine_eagerly(
        self, find: Callable[..., Found], parameters: Parameters, *inputs: Any
    ) -> tuple[list[Gradients], list[Tensor | None], Metrics]:
        """The gradients over all ranks, what clipping divides them by, and the metrics."""
        found, loss, metrics = find(parameters, *inputs)
        with torch.no_grad():
            metrics = {name: value.detach() for name, value in metrics.items()}
            found = [
                self.ranks.mean_gradients(*pair) for pair in zip(parameters, found, strict=True)
            ]
            norms = [total_norm(gradients, loss) for gradients in found]
            total = self.ranks.mean(sum(norms, loss))
            metrics["skipped"] = (total - total).isnan().float()
            divisors = [(norm / self.clip).clamp_min(1) if self.clip else None for norm in norms]
        return found, divisors, metrics

    def _run(self, network: nn.Module, inputs: Tensor, labels: Tensor | None) -> Any:
        with self._precision():
            return network(inputs) if labels is None else network(inputs, labels)

    def _precision(self) -> AbstractContextManager[Any]:
        if not (self.autocast or torch.is_autocast_enabled(self.device.type)):
            return nullcontext()
        return torch.autocast(
            self.device.type, torch.bfloat16, self.autocast, cache_enabled=not self.cuda_graph
        )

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

    def _extra_losses(self, fake: Tensor, real: Tensor, labels: Tensor | None) -> Metrics:
        """The user's term by its name in the log, or nothing."""
        if self.extra_loss is None:
            return {}
        with self._precision():
            term = self.extra_loss(fake, real, labels)
        if not isinstance(term, Tensor) or term.numel() != 1:
            found = tuple(term.shape) if isinstance(term, Tensor) else type(term).__name__
            raise ValueError(f"extra_loss must return a tensor of one number, not {found}")
        return {"extra_loss": term.reshape(())}

    def _draw_latents(self, count: int) -> Tensor:
        latents = torch.empty(count, *self.latent, device=self.device, dtype=self.dtype)
        return latents.normal_() if self.prior == "normal" else latents.uniform_(-1, 1)

    def _training_latents(self, count: int) -> Tensor:
        return self._draw_latents(count)

    def _checked_labels(self, labels: Tensor | None, count: int) -> Tensor | None:
        if not self.conditional:
            return None
        if labels is None or len(labels) != count:
            raise ValueError(f"a conditional model needs a label for each of its {count} samples")
        return to_device(as_tensor("labels", labels), self.device)
