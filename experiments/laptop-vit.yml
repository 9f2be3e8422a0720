# A starting point for fine-tuning a transformer: DINOv2, of which the last four blocks train. Figures: docs/results.md.
name: laptop-vit
seed: 1

data:
  train:
    - {labels: data/raw/train.csv, images: data/raw/train_images}
  crop: flat
  img_size: 224   # a multiple of the 14 px patches
  folds: 5

augmentation: {zoom: [0.95, 1.1]}
sampler: {alpha: 0.3}
arch: {type: vit_small_patch14_dinov2.lvd142m}
optimizer: {type: adamw, args: {lr: 0.0001}}
training: {epochs: 3, batch_size: 16, clip_norm: 1, freeze_stages: 9, freeze_stages_after: 0}
