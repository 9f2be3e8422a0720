# The recipe of general.yml on the competition's training set alone, as `aptos init` writes it for a computer without a GPU.
name: laptop
seed: 1

data:
  train:
    - {labels: data/raw/train.csv, images: data/raw/train_images}
  folds: 5
  crop: even
  img_size: 512  # for a reduced copy of the photographs, lower it, or let `aptos init` choose

augmentation:
  zoom: [0.95, 1.1]
  brightness: 0.35
  contrast: 0
  saturation: 0.35
  tint: 0.15
  sharpness: 1
  noise: 0.02
  field: 0.1
  degrade: 0.05  # seldom, because it can erase an eye's only lesion
  artefacts: 0.5
  dirt: 0.25
sampler: {alpha: 0.1}
arch: {type: tf_efficientnet_b0.ns_jft_in1k, args: {stride: 16, pooling: peak}}
loss: {type: smooth_l1, args: {beta: 0.5}}
optimizer: {type: adamw, args: {lr: 0.0008}}
training:
  epochs: 7
  batch_size: 16
  lesion_finding: 2.5
  clip_norm: 5
  ema: 0.99
  freeze_stages: 3
  freeze_stages_after: 0.5
