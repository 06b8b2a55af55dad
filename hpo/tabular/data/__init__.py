"""Turn a file or a data frame into arrays.

`read` and `frame` give columns of cells, which `numbers`, `dates`, `durations` and `levels` parse. For training,
`prepare` infers a `Schema` and builds a `Table`. For prediction, `encoder` applies the stored schema to new rows.
"""
