"""A thin training layer over `fgan_ops`: trainers, networks, and comparisons of samples."""

from . import networks
from ._common.devices import default_device
from .measures.density_ratio import LogDensityRatio, log_density_ratio
from .measures.distances import energy_distance, mmd
from .measures.divergence import Estimate, estimate_divergence
from .measures.mutual_information import mutual_information
from .measures.parzen import parzen_log_likelihood
from .measures.two_sample import two_sample_test
from .training.adversarial import Trainer
from .training.base_trainer import BaseTrainer
from .training.distance import DistanceTrainer
from .training.loop import TrainingDiverged
from .training.vae import VAETrainer

__all__ = [
    "BaseTrainer",
    "DistanceTrainer",
    "Estimate",
    "LogDensityRatio",
    "Trainer",
    "TrainingDiverged",
    "VAETrainer",
    "default_device",
    "energy_distance",
    "estimate_divergence",
    "log_density_ratio",
    "mmd",
    "mutual_information",
    "networks",
    "parzen_log_likelihood",
    "two_sample_test",
]
