# Small images and three folds: held-out scores of every photograph in minutes, for trying out ensembles.
name: quick

data:
  train:
    - {labels: data/raw/train.csv, images: data/raw/train_images}
  crop: circle
  img_size: 96
  folds: 3

augmentation: {zoom: [0.9, 1.05]}
arch: {type: tf_efficientnet_lite0}
optimizer: {type: adamw, args: {lr: 0.0005}}
training: {epochs: 3, batch_size: 16}
