# A well-known recipe for Kaggle's Ames table, as one trial. See docs/examples/house-prices.md.
name: house-recipe
data: {path: train.csv, target: SalePrice, id: Id}
metric: mse
validation: {method: split, fraction: 0.3}
selection:
  method: correlation
  top: 10
  among: numeric
  keep: [HouseStyle, ExterQual, KitchenQual, Neighborhood, LotArea, LotFrontage, CentralAir, Fireplaces]
search: {method: grid}  # every value below is fixed, so the grid is one trial
models:
  mlp:
    space:
      scaling: standard
      layers: 128-256-128-64
      dropout: 0.2
      dropout_layers: 3
      optimizer: sgd
      learning_rate: 1e-3
      schedule: constant
      weight_decay: 1e-5
      batch_size: 64
      epochs: 2000
      patience: 100
      precision: fp32
