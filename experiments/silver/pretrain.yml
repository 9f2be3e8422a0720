# Step 1 of the silver-medal recipe (docs/recipe.md): pretrain on all of the 2015 set, and validate on 2019.
# Run it once for each crop, with --set data.crop=ben and so on.
name: silver-pretrain
seed: 1234

data:
  train:
    - labels: data/raw/diabetic-retinopathy-detection/trainLabels_cropped.csv
      images: data/raw/diabetic-retinopathy-detection/resized_train_cropped
      use: train
      skip_unusable: true
    - labels: data/raw/diabetic-retinopathy-detection/testLabels.csv
      images: data/raw/diabetic-retinopathy-detection/resized_test
      use: train
      skip_unusable: true
    - {labels: data/raw/train.csv, images: data/raw/train_images, use: validate}
  crop: tight
  img_size: 256

augmentation: {zoom: [1.0, 1.12], erase: 0.8, erase_area: [0.05, 0.15], erase_aspect: [0.4, 2.5]}
sampler: {alpha: 0.8, epoch_batches: 800}
arch: {type: tf_efficientnet_b2, args: {dropout: 0.3, drop_path: 0.2}}
optimizer: {type: ranger, args: {lr: 0.001, betas: [0.9, 0.999], threshold: 4, weight_decay: 0.0005}}
lr_scheduler: {type: CosineAnnealingScheduler, args: {start_lr: 0.001, start_anneal: 10, n_epochs: 150}}
training: {epochs: 150, batch_size: 40, label_noise: 0.15}
