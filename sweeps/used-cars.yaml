# For Tianchi's used-car table. See docs/examples/used-cars.md.
name: used-cars
data: {path: train.csv, target: price, id: SaleID, drop: [regDate, creatDate], target_transform: search}
metric: mae
validation: {folds: 5}
budget: {time: 60s}
models:
  lightgbm:
    first:
      - num_leaves: 64
        max_depth: 10
        learning_rate: 0.1
        bagging_fraction: 0.8
        feature_fraction: 0.8
        lambda_l1: 0.5
        lambda_l2: 0.5
        early_stopping_rounds: 50
  xgboost:
  gbdt:
  linear:
    space: {penalty: [ridge, lasso]}
  tree:
  forest:
