# The 2019 techniques at laptop size: a first stage on small images, for laptop-ranger-finetune.yml to start from.
name: laptop-ranger

data:
  train:
    - {labels: data/raw/train.csv, images: data/raw/train_images}
  crop: circle
  img_size: 160

augmentation: {zoom: [0.95, 1.15]}
sampler: {alpha: 0.3}
arch: {type: tf_efficientnet_lite0}
optimizer: {type: ranger, args: {lr: 0.003, weight_decay: 0.0005}}
lr_scheduler: {type: flat_cosine}
training: {epochs: 4, batch_size: 16, label_noise: 0.1}
