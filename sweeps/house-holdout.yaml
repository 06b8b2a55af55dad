# With the same seed, this holds out the 30% of the rows that house-recipe.yaml validates on.
# See docs/examples/house-prices.md.
name: house-holdout
data: {path: train.csv, target: SalePrice, id: Id, target_transform: log}
metric: mse
validation: {holdout: 0.3}
budget: {time: 60s}
