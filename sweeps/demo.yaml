# `make demo` writes this table from scikit-learn's copy of the Wisconsin breast cancer data
# (Wolberg, Street and Mangasarian; UCI), and runs this sweep.
name: demo
data: {path: ../build/breast-cancer.csv, target: target}
validation: {holdout: 0.2}
budget: {time: 20s}
