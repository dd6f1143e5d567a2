"""What a page of PyTorch reaches, by the recipe that an expert would pick for the data.

    python benchmarks/short_script.py classes FOLDER SEED  # logistic regression on a frozen DINOv2
    python benchmarks/short_script.py masks PETS SEED      # a small head on a frozen DINOv2
    python benchmarks/short_script.py tuned FOLDER SEED    # a fine-tuned ResNet-18
    python benchmarks/short_script.py crops FOLDER SEED    # a U-Net on crops, for one thin class

`race_init.py --help` gives the layouts. It needs torch, transformers and scikit-learn, and prints
its score on the test data.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn.functional import interpolate as resized
from transformers import AutoModel

SIDE, GRID, MASK_SIDE, EPOCHS, BATCH, CROP = 224, 16, 128, 30, 8, 96
MOST_FROZEN = 5000  # training pictures whose features are computed
MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


@torch.no_grad()
def tokens_of(files: list[Path]) -> Any:
    model, found = AutoModel.from_pretrained("facebook/dinov2-small").eval(), []
    for start in range(0, len(files), BATCH):
        photos = (Image.open(file).convert("RGB") for file in files[start : start + BATCH])
        pixels = np.stack(
            [photo.resize((SIDE, SIDE), Image.Resampling.BICUBIC) for photo in photos]
        )
        x = (torch.tensor(pixels) / 255 - MEAN) / DEVIATION
        found.append(model(x.permute(0, 3, 1, 2)).last_hidden_state)
    return torch.cat(found)


def classes(folder: Path) -> float:
    def read(split: str) -> tuple[Any, list[str]]:
        files = sorted(folder.glob(f"{split}/*/*"))
        if split == "train":
            files = [files[n] for n in torch.randperm(len(files))[:MOST_FROZEN]]
        return tokens_of(files)[:, 0].numpy(), [file.parent.name for file in files]

    return float(LogisticRegression(max_iter=1000).fit(*read("train")).score(*read("test")))


def masks(folder: Path) -> float:
    """The mean IoU at the masks' own size."""

    def read(listed: str) -> tuple[Any, list[Image.Image]]:
        names = [
            row.split()[0] for row in (folder / "annotations" / listed).read_text().splitlines()
        ]
        patches = tokens_of([folder / f"images/{name}.jpg" for name in names])[:, 1:]
        trimaps = [Image.open(folder / f"annotations/trimaps/{name}.png") for name in names]
        return patches.reshape(-1, GRID, GRID, 384).permute(0, 3, 1, 2), trimaps

    def unit(before: int, after: int) -> list[Any]:
        return [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()]

    up = nn.Upsample(scale_factor=2, mode="bilinear")
    head = nn.Sequential(*unit(384, 128), up, *unit(128, 64), up, nn.Conv2d(64, 3, 1), up)
    x, trimaps = read("trainval.txt")
    small = [mask.resize((MASK_SIDE, MASK_SIDE), Image.Resampling.NEAREST) for mask in trimaps]
    y, optimizer = torch.tensor(np.stack(small)).long() - 1, torch.optim.AdamW(head.parameters())
    steps = len(x) // BATCH
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, EPOCHS * steps)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(x))[: steps * BATCH].split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(head(x[batch]), y[batch]).backward()
            optimizer.step()
            schedule.step()
    counts = np.zeros((3, 3))
    for patches, trimap in zip(*read("test.txt"), strict=True):
        logits = nn.functional.interpolate(
            head.eval()(patches[None]), trimap.size[::-1], mode="bilinear"
        )
        cells = 3 * (np.asarray(trimap) - 1) + logits[0].argmax(0).numpy()
        counts += np.bincount(cells.ravel(), minlength=9).reshape(3, 3)
    return float(np.mean(counts.diagonal() / (counts.sum(0) + counts.sum(1) - counts.diagonal())))


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = (
            nn.Conv2d(before, after, 3, stride, 1, bias=False),
            nn.BatchNorm2d(after),
        )
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        narrow = nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)
        self.downsample = nn.Sequential(*narrow * (stride > 1))

    def forward(self, x: Any) -> Any:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """With timm's weights. It gives the maps of the stem and of the first `stages`."""

    def __init__(self, stages: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.stages = []
        for n in range(stages):
            own = 64 * 2**n
            self.stages.append(nn.Sequential(Block(max(64, own // 2), own), Block(own, own)))
            self.add_module(f"layer{n + 1}", self.stages[-1])
        state = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        assert not self.load_state_dict(state, strict=False).missing_keys

    def forward(self, pixels: Any) -> list[Any]:
        x = ((pixels / 255 - MEAN) / DEVIATION).permute(0, 3, 1, 2)
        maps = [self.bn1(self.conv1(x)).relu()]
        x = nn.functional.max_pool2d(maps[0], 3, 2, 1)
        return maps + [x := stage(x) for stage in self.stages]


def fit(model: Any, steps: int, rate: float, loss_of_a_batch: Callable[[], Any]) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of_a_batch().backward()
        optimizer.step()
        schedule.step()
    model.eval().requires_grad_(False)


def tuned(folder: Path) -> float:
    """At 224 pixels with flips, or at 64 for small pictures."""

    def read(split: str) -> tuple[Any, Any]:
        files = sorted(folder.glob(f"{split}/*/*"))
        pixels = [
            np.asarray(Image.open(file).convert("RGB").resize((side, side))) for file in files
        ]
        labels = [names.index(file.parent.name) for file in files]
        return torch.tensor(np.stack(pixels)), torch.tensor(labels)

    names = sorted(one.name for one in (folder / "train").iterdir())
    side = SIDE if min(Image.open(next(folder.glob("train/*/*"))).size) > 64 else 64
    (x, y), model = read("train"), nn.ModuleList([ResNet18(4), nn.Linear(512, len(names))])

    def logits(pixels: Any) -> Any:
        return model[1](model[0](pixels)[-1].mean((2, 3)))

    def loss() -> Any:
        batch = torch.randint(len(x), (16 if side == SIDE else 64,))
        pixels = x[batch].flip(2) if torch.rand(()) < 0.5 else x[batch]
        return nn.functional.cross_entropy(logits(pixels), y[batch])

    fit(model, 400 if side == SIDE else 800, 1e-3, loss)
    x, y = read("test")
    return float((torch.cat([logits(part) for part in x.split(32)]).argmax(1) == y).float().mean())


def crops(folder: Path) -> float:
    """The Dice score of the foreground, at the stored size."""

    def read(split: str) -> list[Any]:
        """Each picture, with its mask as a fourth band."""
        files = (sorted((folder / split / part).iterdir()) for part in ("images", "masks"))
        return [
            np.dstack(
                [Image.open(one).convert("RGB"), np.array(Image.open(two).convert("L")) > 127]
            )
            for one, two in zip(*files, strict=True)
        ]

    def unit(before: int, after: int) -> Any:
        return nn.Sequential(
            nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()
        )

    pairs, random = read("train"), np.random.default_rng(torch.initial_seed())
    units = unit(256 + 128, 128), unit(128 + 64, 64), unit(64 + 64, 32), unit(32, 16)
    model = nn.ModuleList([ResNet18(3), *units, nn.Conv2d(16, 1, 1)])

    def logits(pixels: Any) -> Any:
        *skips, x = model[0](pixels)
        for own, skip in zip(units, skips[::-1], strict=False):
            x = own(torch.cat([resized(x, skip.shape[2:], mode="bilinear"), skip], 1))
        return model[-1](units[-1](resized(x, pixels.shape[1:3], mode="bilinear")))[:, 0]

    def crop() -> Any:
        pair = pairs[random.integers(len(pairs))]
        pair = np.pad(pair, [(0, max(0, CROP - n)) for n in pair.shape[:2]] + [(0, 0)])
        places, slack = np.argwhere(pair[..., 3]), np.array(pair.shape[:2]) - CROP
        top, left = random.integers(slack + 1)
        if len(places) and random.random() < 0.5:
            top, left = (random.choice(places) - random.integers(CROP, size=2)).clip(0, slack)
        part = np.rot90(pair[top : top + CROP, left : left + CROP], random.integers(4))
        return part[:: random.choice([-1, 1])]

    def loss() -> Any:
        batch = torch.tensor(np.stack([crop() for _ in range(BATCH)])).float()
        found, truth = logits(batch[..., :3]), batch[..., 3]
        dice = (2 * (found.sigmoid() * truth).sum() + 1) / (found.sigmoid().sum() + truth.sum() + 1)
        return nn.functional.binary_cross_entropy_with_logits(found, truth) + 1 - dice

    fit(model, 1200, 2e-3, loss)
    both = total = 0
    for pair in read("test"):
        found = (logits(torch.tensor(pair[None, ..., :3]))[0] > 0).numpy()
        both, total = both + (found * pair[..., 3]).sum(), total + found.sum() + pair[..., 3].sum()
    return float(2 * both / total)


if __name__ == "__main__":
    recipe, place, seed = sys.argv[1:]
    torch.manual_seed(int(seed))
    print({one.__name__: one for one in (classes, masks, tuned, crops)}[recipe](Path(place)))
