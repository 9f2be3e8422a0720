# EfficientNet-Lite0 on the competition's training set, for a computer without a GPU. Figures: docs/results.md.
name: laptop
seed: 1

data:
  train:
    - {labels: data/raw/train.csv, images: data/raw/train_images}
  crop: circle
  img_size: 224
  folds: 5

augmentation: {rotation: 180, zoom: [0.95, 1.1], brightness: 0.15}
sampler: {alpha: 0.3}
arch: {type: tf_efficientnet_lite0, args: {pretrained: true}}
optimizer: {type: adamw, args: {lr: 0.0005, weight_decay: 0.01}}
lr_scheduler: {type: flat_cosine}
training: {epochs: 8, batch_size: 16, start_size: 144, ema: 0.99}
