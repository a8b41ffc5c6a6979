"""A thin training layer over `fgan_ops`: trainers, networks, and comparisons of samples."""

from . import networks
from .base import BaseTrainer
from .devices import default_device
from .distances import energy_distance, mmd, two_sample_test
from .estimation import Estimate, estimate_divergence
from .information import mutual_information
from .loop import TrainingDiverged
from .methods import DistanceTrainer, VAETrainer
from .parzen import parzen_log_likelihood
from .ratio import LogDensityRatio, log_density_ratio
from .trainer import Trainer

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
