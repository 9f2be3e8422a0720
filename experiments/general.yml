# The model to use: EfficientNet-B0 on four clinics, whose folds hold out patients. Figures: docs/results.md.
name: general
seed: 1

data:
  train:  # the weights favour the clinics whose disease is faint, and whose photographs are sharp enough to show it
    - {clinic: APTOS, labels: data/raw/train.csv, images: data/raw/train_images, weight: 0.35}
    - {clinic: DeepDRiD, labels: data/raw/deepdrid/labels.csv, images: data/raw/deepdrid/images}
    - {clinic: IDRiD, labels: data/raw/idrid/labels.csv, images: data/raw/idrid/images}
    - {clinic: ODIR, labels: data/raw/odir/labels.csv, images: data/raw/odir/images, weight: 1.3}
  folds: 5
  crop: even
  img_size: 512

augmentation:
  zoom: [0.95, 1.1]
  brightness: 0.35
  contrast: 0
  saturation: 0.35
  tint: 0.15
  sharpness: 1
  noise: 0.02
  field: 0.1
  degrade: 0.05  # seldom, because it can erase an eye's only lesion
  artefacts: 0.5
  dirt: 0.25
  outlines: data/raw/lesions  # with null, all lesions are drawn
sampler: {alpha: 0.1, epoch_batches: 400}
arch: {type: tf_efficientnet_b0.ns_jft_in1k, args: {stride: 16, pooling: peak}}
loss: {type: smooth_l1, args: {beta: 0.5}}
optimizer: {type: adamw, args: {lr: 0.0008}}
training:
  epochs: 3
  batch_size: 16
  lesion_finding: 2.5
  clip_norm: 5
  ema: 0.99
  freeze_stages: 3
  freeze_stages_after: 0.5
