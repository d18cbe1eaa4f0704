name: csv # your table
path: null # a CSV, TSV or Parquet file with a header
target: null # the column to predict
task: auto # classification or regression; auto regresses on numbers, unless they are whole and have at most 20 values
ignore: [] # columns to leave out
categorical: [] # columns that are categories although they look like numbers or dates
group: null # a column, such as a patient's number, whose values each stay within one split; it is not a feature
test_path: null # a second file, to test on
test_fraction: null # the share that is held out for testing; null is 0.2, unless there is a test_path
