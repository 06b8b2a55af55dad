# docs/examples/polynomial.md has the code that writes this table.
name: polynomial
data: {path: ../polynomial.csv, target: y}
metric: mse
search: {method: grid}
models:
  linear:
    space: {penalty: none, degree: [1, 2, 3, 4, 6, 10, 15]}
