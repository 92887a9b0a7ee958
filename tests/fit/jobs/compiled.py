"""A timm model under torch.compile. The argument is the mode."""

import sys

import timm
import torch

model = (
    timm.create_model("test_resnet", num_classes=10).cuda().to(memory_format=torch.channels_last)
)
optimizer, scaler = torch.optim.SGD(model.parameters(), momentum=0.9), torch.amp.GradScaler()
model = torch.compile(model, mode=sys.argv[1])
while True:
    images, labels = torch.rand(8, 3, 64, 64).cuda(), torch.zeros(8, dtype=torch.long).cuda()
    with torch.autocast("cuda"):
        loss = torch.nn.functional.cross_entropy(model(images), labels)
    assert loss.isfinite()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
