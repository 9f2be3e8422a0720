# Step 3 of the silver-medal recipe (docs/recipe.md): the groups, sizes and weights of the 2019 submission.
# To use 2019 checkpoints instead, list them under `models` and give their group its `crop`.
name: silver
groups:
  - {name: ben, weight: 0.8, models: [saved/ben/fold-0, saved/ben/fold-1, saved/ben/fold-2]}
  - {name: circle, weight: 1.0, models: [saved/circle/fold-0, saved/circle/fold-1, saved/circle/fold-2]}
  - {name: tight, weight: 0.7, models: [saved/tight/fold-0, saved/tight/fold-1]}
  - {name: mixup, weight: 0.6, models: [saved/mixup/fold-0, saved/mixup/fold-1]}
  - name: b5
    weight: 1.4
    models: [saved/b5/fold-0, saved/b5/fold-1, saved/b5/fold-2, saved/b5/fold-3, saved/b5/fold-4]
