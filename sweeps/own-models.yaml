# A model from another library, a trainer and a metric of your own, for any regression. See docs/own-models.md.
# pip install catboost; hpo run sweeps/own-models.yaml --data FILE --target COLUMN
name: own-models
data: {path: train.csv, target: y}
metric: min:sklearn.metrics.median_absolute_error
budget: {time: 60s}
models:
  lightgbm:
  catboost:
    estimator: catboost.CatBoostRegressor
    space:
      depth: {low: 3, high: 7}
      learning_rate: {low: 0.03, high: 0.3, log: true}
      iterations: 200
      thread_count: 1
      verbose: false
      allow_writing_files: false
  net:
    trainer: own_net.Net  # own_net.py is in this folder
    space:
      width: [32, 64, 128]
      learning_rate: {low: 1e-3, high: 2e-2, log: true}
      epochs: 20
