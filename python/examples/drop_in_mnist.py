"""An ordinary GAN loop on MNIST. The two marked lines are all that fgan_ops changes.

python drop_in_mnist.py MNIST_FOLDER [--divergence hinge] [--epochs 20]
"""

import argparse
from pathlib import Path

import torch
from torch import nn

from fgan_ops import conjugate_loss, generator_loss
from fgan_train import default_device
from fgan_train.data import open_source
from fgan_train.pictures import image_grid

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("mnist", type=Path, help="the folder of MNIST's idx files")
parser.add_argument("--divergence", default="gan")
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--out", default="digits.png")
options = parser.parse_args()

torch.manual_seed(0)
device = default_device()  # the GPU if one works, else the CPU
source = open_source(options.mnist)
images = 2 * source.read(range(len(source))).flatten(1).to(device) - 1

generator = nn.Sequential(
    *(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU()),
    *(nn.Linear(256, 512), nn.BatchNorm1d(512), nn.ReLU()),
    *(nn.Linear(512, 784), nn.Tanh()),
).to(device)
critic = nn.Sequential(
    *(nn.Linear(784, 256), nn.LeakyReLU(0.2)),
    *(nn.Linear(256, 256), nn.LeakyReLU(0.2)),
    nn.Linear(256, 1),  # A raw logit: no sigmoid.
).to(device)
generator_adam = torch.optim.Adam(generator.parameters(), 5e-4, (0.5, 0.999), fused=True)
critic_adam = torch.optim.Adam(critic.parameters(), 5e-4, (0.5, 0.999), fused=True)

for epoch in range(1, options.epochs + 1):
    for rows in torch.randperm(len(images), device=device).split(100):
        real = images[rows]
        fake = generator(torch.randn(100, 64, device=device))

        critic_adam.zero_grad()
        loss = conjugate_loss(critic(real), critic(fake.detach()), options.divergence)  # <--
        loss.backward()
        critic_adam.step()

        generator_adam.zero_grad()
        generator_loss(critic(fake), options.divergence).backward()  # <--
        generator_adam.step()
    print(f"epoch {epoch}: critic loss {loss.item():.3f}")

with torch.no_grad():
    samples = generator.eval()(torch.randn(100, 64, device=device))
image_grid((samples.view(-1, 1, 28, 28).cpu() + 1) / 2).save(options.out)
print(f"Wrote {options.out}")
