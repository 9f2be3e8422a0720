# laptop.yml with EfficientNet-B0, on larger images. Train it with --fold all. Figures: docs/results.md.
name: laptop-best
seed: 1

data:
  train:
    - {labels: data/raw/train.csv, images: data/raw/train_images}
  crop: flat
  img_size: 256
  folds: 5

augmentation: {zoom: [0.95, 1.1]}
sampler: {alpha: 0.3}
arch: {type: tf_efficientnet_b0.ns_jft_in1k}
optimizer: {type: adamw, args: {lr: 0.0007}}
training: {epochs: 6, batch_size: 16, start_size: 160, ema: 0.99, freeze_stages: 3, freeze_stages_after: 0.2}
