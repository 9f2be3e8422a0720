# Step 2 of the silver-medal recipe (docs/recipe.md): stands in for the third party's B5 models, whose recipe is not known.
name: silver-b5
seed: 12346

data:
  train:
    - {labels: data/raw/train.csv, images: data/raw/train_images}
  crop: circle
  img_size: 256

augmentation:
  zoom: [1.0, 1.12]
  brightness: 0.2
sampler: {alpha: 0.7, epoch_batches: 60}
arch: {type: tf_efficientnet_b5, args: {dropout: 0.4, drop_path: 0.2}}
optimizer: {type: ranger, args: {weight_decay: 0.0005}}
lr_scheduler: {type: CosineAnnealingScheduler, args: {start_lr: 0.0005, start_anneal: 4, n_epochs: 20}}
training: {epochs: 20, batch_size: 40, label_noise: 0.1}
