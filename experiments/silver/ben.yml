# Step 2 of the silver-medal recipe (docs/recipe.md): fine-tune on Ben Graham's crop.
name: silver-ben
seed: 12346

data:
  train:
    - {labels: data/raw/train.csv, images: data/raw/train_images}
  crop: ben
  img_size: 256

augmentation:
  zoom: [1.0, 1.12]
  shift: 0.07
  brightness: 0
  contrast: 0
  saturation: 0
  erase: 0.8
  erase_area: [0.05, 0.15]
  erase_aspect: [0.4, 2.5]
sampler: {alpha: 0.7, epoch_batches: 60}
arch: {type: tf_efficientnet_b2, args: {dropout: 0.3, drop_path: 0.2}}
optimizer: {type: ranger, args: {weight_decay: 0.0005}}
lr_scheduler: {type: CosineAnnealingScheduler, args: {start_lr: 0.0005, start_anneal: 4, n_epochs: 20}}
training: {epochs: 20, batch_size: 40, label_noise: 0.1}
