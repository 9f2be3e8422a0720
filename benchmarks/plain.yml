# The plain recipe that speed.py measures experiments/laptop-flat.yml against.
name: plain

data:
  train:
    - {labels: data/raw/train.csv, images: data/raw/train_images}
  crop: circle
  img_size: 224

augmentation: {zoom: [0.9, 1.05], brightness: 0.15, contrast: 0, saturation: 0}
arch: {type: tf_efficientnet_lite0}
optimizer: {type: adamw, args: {lr: 0.0005, weight_decay: 0.01}}
lr_scheduler: {type: flat_cosine}
training: {epochs: 6, batch_size: 16, cut_points: round}
