# The model to use: it trains on all three clinics, and its folds hold out patients. Figures: docs/results.md.
name: general
seed: 1

data:
  train:
    - {clinic: APTOS, labels: data/raw/train.csv, images: data/raw/train_images}
    - {clinic: DeepDRiD, labels: data/raw/deepdrid/labels.csv, images: data/raw/deepdrid/images}
    - {clinic: IDRiD, labels: data/raw/idrid/labels.csv, images: data/raw/idrid/images}
  folds: 5
  crop: even
  img_size: 384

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
  dirt: 0.25
sampler: {alpha: 0.15, clinic_balance: 0.5}
arch: {type: mobilenetv3_large_100.ra_in1k, args: {stride: 16, pooling: peak}}
loss: {type: smooth_l1, args: {beta: 0.5}}
optimizer: {type: adamw, args: {lr: 0.0015}}
training:
  epochs: 5
  batch_size: 16
  start_size: 256
  clip_norm: 5
  ema: 0.99
  freeze_stages: 3
  freeze_stages_after: 0.5
