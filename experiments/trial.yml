# About two minutes a run on a CPU: a base for comparing settings with `aptos sweep`.
name: trial

data:
  train:
    - {labels: data/raw/train.csv, images: data/raw/train_images}
  crop: flat
  img_size: 160

augmentation: {zoom: [0.95, 1.1]}
sampler: {alpha: 0.3}
arch: {type: mobilenetv3_large_100.ra_in1k}
optimizer: {type: adamw, args: {lr: 0.0007}}
training: {epochs: 2, batch_size: 16, ema: 0.98, freeze_stages: 3, freeze_stages_after: 0.2}
