"""Lightning, with early stopping and a checkpoint after every step. Its argument is the GPUs."""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.Flatten(), nn.Linear(57600, 10)
        )

    def training_step(self, batch, _):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


data = torch.utils.data.TensorDataset(torch.rand(32, 3, 32, 32), torch.zeros(32, dtype=torch.long))
lightning.Trainer(
    devices=int(sys.argv[1]),
    precision="16-mixed",
    max_epochs=100,
    callbacks=[EarlyStopping("loss", patience=1, min_delta=0.01), ModelCheckpoint("out")],
    plugins=[LightningEnvironment()],
).fit(Classifier(), torch.utils.data.DataLoader(data, batch_size=32))
