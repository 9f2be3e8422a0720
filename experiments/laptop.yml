# MobileNetV3 on the competition's training set, for a computer without a GPU. Figures: docs/results.md.
name: laptop
seed: 1

data:
  train:
    - {labels: data/raw/train.csv, images: data/raw/train_images}
  crop: even
  img_size: 288
  folds: 5

augmentation:
  zoom: [0.95, 1.1]
  brightness: 0.35
  contrast: 0
  saturation: 0.35
  tint: 0.15
  sharpness: 1
  noise: 0.03
  field: 0.15
  degrade: 0.25
  artefacts: 0.5
  lesions: 0.2
sampler: {alpha: 0.2}
arch: {type: mobilenetv3_large_100.ra_in1k, args: {stride: 16, pooling: peak}}
optimizer: {type: adamw, args: {lr: 0.0015}}
training:
  epochs: 7
  batch_size: 16
  start_size: 224
  clip_norm: 5
  ema: 0.99
  freeze_stages: 3
  freeze_stages_after: 0.5
