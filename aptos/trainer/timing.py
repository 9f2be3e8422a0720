"""How long a fold will take on this machine, from a few timed steps."""

import time

import torch

from aptos.base.config import Config
from aptos.data_loader.batches import image_size
from aptos.data_loader.patches import patch_side
from aptos.trainer.cpu_layers import tune_layers
from aptos.trainer.early_stages import EarlyStages
from aptos.trainer.fine_tuning import load_initial_weights
from aptos.utils.devices import DeviceConfig, training_kernels

SCORING_COST = 0.35  # of a photograph's training step, for each view of it that is scored
PATCH_COST = 2  # of a pixel of a photograph, for one of a patch, which has to be painted and trains every stage


def _seconds_per_photograph(config: Config, device_config: DeviceConfig) -> float:
    args = config.arch.args.model_copy(update={"pretrained": False})  # nothing is downloaded
    config = config.model_copy(update={"arch": config.arch.model_copy(update={"args": args})})
    network = device_config.place(load_initial_weights(config, 0, None).network).train()
    if device_config.is_cpu:
        tune_layers(network)
    stages = EarlyStages(network, config.training.freeze_stages)
    if config.training.freeze_stages:
        stages.freeze()
    number, side = 4 if device_config.is_cpu else config.training.batch_size, config.data.img_size
    images = torch.rand(number, 3, side, side, device=device_config.device).contiguous(
        memory_format=device_config.layout
    )
    for _ in range(2):  # the first also sets the kernels up
        start = time.perf_counter()
        with device_config.autocast():
            total = stages(images).sum()
        total.backward()
        total.item()  # waits for a GPU
    return (time.perf_counter() - start) / number


def training_time_text(config: Config, photographs: int) -> str:
    training = config.training
    device_config = DeviceConfig.for_training(config.device, training.precision, config.data.img_size)
    with torch.random.fork_rng(devices=[]), training_kernels():
        seconds = _seconds_per_photograph(config, device_config)
    held_out = photographs / config.data.folds
    epochs = sum((image_size(config, epoch) / config.data.img_size) ** 2 for epoch in range(training.epochs))
    epochs += (
        PATCH_COST
        * training.lesion_finding
        * training.epochs
        * (patch_side(config.data.img_size) / config.data.img_size) ** 2
    )
    minutes = seconds * (epochs * (photographs - held_out) + SCORING_COST * (training.epochs + 4) * held_out) / 60
    length = f"{minutes / 60:.1f} hours" if minutes > 90 else f"{max(2, round(minutes))} minutes"
    return (
        f"{training.epochs} epochs at {config.data.img_size} px will take roughly {length} a fold on {device_config}."
    )
