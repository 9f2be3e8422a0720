# The second stage, at full size. Start it with -r from a run of laptop-ranger.yml.
name: laptop-ranger-finetune
seed: 2

data:
  train:
    - {labels: data/raw/train.csv, images: data/raw/train_images}
  crop: circle
  img_size: 224

augmentation: {zoom: [0.95, 1.15]}
sampler: {alpha: 0.3}
arch: {type: tf_efficientnet_lite0}
optimizer: {type: ranger, args: {lr: 0.002, weight_decay: 0.0005}}
lr_scheduler: {type: flat_cosine}
training: {epochs: 4, batch_size: 16, label_noise: 0.1, ema: 0.99}
