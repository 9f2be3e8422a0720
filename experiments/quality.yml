# Tells photographs that are good enough to grade from those that must be taken again, for `predict --quality-model`.
# It trains on DeepDRiD's "Overall quality". Figures: docs/new-clinic.md.
name: quality
seed: 1

data:
  train:
    - {labels: data/raw/deepdrid/labels.csv, images: data/raw/deepdrid/images, grade_column: Overall quality}
  grades: [poor, good]
  crop: circle            # unlike `flat`, it keeps the haze and the shadows
  img_size: 160
  folds: 5

# Blur, exposure and the place of the optic disc are what is judged, so only turns and flips are harmless.
augmentation: {zoom: [1, 1], brightness: 0.05, contrast: 0, saturation: 0.1}
arch: {type: mobilenetv3_large_100.ra_in1k}
optimizer: {type: adamw, args: {lr: 0.0003}}
# The labels are noisy, so longer training learns them by heart.
training: {epochs: 3, batch_size: 16, ema: 0.99, freeze_stages: 3, freeze_stages_after: 0.5, cut_points: round}
