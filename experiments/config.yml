# EfficientNet-B2 at 256 px on the competition's training set, for one GPU.
name: b2-circle
seed: 1

data:
  train:
    - {labels: data/raw/train.csv, images: data/raw/train_images}
  crop: circle
  img_size: 256
  folds: 5

augmentation: {rotation: 180, zoom: [0.9, 1.1], brightness: 0.2}
arch: {type: tf_efficientnet_b2, args: {pretrained: true, dropout: 0.3, drop_path: 0.2}}
optimizer: {type: adamw, args: {lr: 0.0005, weight_decay: 0.01}}
lr_scheduler: {type: flat_cosine}
training: {epochs: 20, batch_size: 32}
