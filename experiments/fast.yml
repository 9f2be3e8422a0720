# The 2019 project's optimiser and crop on a small network, for trying that recipe without a GPU.
name: fast

data:
  train:
    - {labels: data/raw/train.csv, images: data/raw/train_images}
  crop: circle
  img_size: 176

augmentation: {zoom: [0.95, 1.15]}
sampler: {alpha: 0.3}
arch: {type: tf_efficientnet_lite0}
optimizer: {type: ranger, args: {lr: 0.003, weight_decay: 0.0005}}
lr_scheduler: {type: flat_cosine}
training: {epochs: 5, batch_size: 16, start_size: 112, ema: 0.98}
