# A short recipe for APTOS itself, with no painting. Train it with --fold all. Figures: docs/results.md.
name: laptop-best
seed: 1

data:
  train:
    - {labels: data/raw/train.csv, images: data/raw/train_images}
  crop: flat
  img_size: 288
  folds: 5

augmentation: {zoom: [0.95, 1.1]}
sampler: {alpha: 0.3}
arch: {type: mobilenetv3_large_100.ra_in1k}
optimizer: {type: adamw, args: {lr: 0.0007}}
training: {epochs: 3, batch_size: 16, ema: 0.99, freeze_stages: 3, freeze_stages_after: 0.2}
