"""Adds the fused mutual-channel loss to a training loop of your own, on a timm model.

python examples/own_loop.py
"""

import timm
import torch
import torch.nn.functional as F

import fgvc_fast
from fgvc_fast.data import Preprocessing, read_dataset

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

# Your own data and model go here. These are the built-in birds and a very small ResNet.
data = read_dataset(None)
preprocess = Preprocessing(image_size=48, resize_to=64, keep_aspect=False, mean=(0.5,) * 3, std=(0.25,) * 3)
pairs = [(preprocess(sample.picture()), sample.label) for sample in data.train]
loader = torch.utils.data.DataLoader(pairs, batch_size=32, shuffle=True)
model = timm.create_model("test_resnet", num_classes=len(data.classes)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

mutual_channel = fgvc_fast.nn.MutualChannelLoss(model.num_features, len(data.classes)).to(device)

for epoch in range(1, 4):
    losses = []
    for images, labels in loader:
        images, labels = images.to(device), labels.to(device)
        maps = model.forward_features(images)  # [B, C, H, W]
        discriminality, diversity = mutual_channel(maps, labels)
        loss = F.cross_entropy(model.forward_head(maps), labels) + 0.1 * (discriminality + 10 * diversity)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    print(f"epoch {epoch}: loss {torch.stack(losses).mean():.3f}")
