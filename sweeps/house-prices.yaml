# For Kaggle's Ames table: hpo run sweeps/house-prices.yaml --data path/to/train.csv
name: house-prices
data: {path: train.csv, target: SalePrice, id: Id, target_transform: log}
metric: rmse
validation: {folds: 5}
budget: {time: 10m, trials: 200}  # whichever ends first
models:
  lightgbm:  # empty: the built-in space
  xgboost:
  mlp:
    space:  # overrides the built-in space key by key
      depth: {low: 1, high: 5}
      dropout: {low: 0.0, high: 0.5}
      weight_decay: {low: 1e-6, high: 1e-1, log: true}
      optimizer: [sgd, momentum, adam, adamw]
      learning_rate: {low: 1e-4, high: 1e-1, log: true}
      batch_size: 64  # a single value is fixed
