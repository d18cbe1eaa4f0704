name: csv # your table
path: null # a CSV, TSV or Parquet file
header: true # whether it has one; false names the columns column_1, column_2 and so on, and a list gives their names
target: null # the column to predict
task: auto # classification or regression; auto regresses on numbers, unless they are whole and have at most 20 values
ignore: [] # columns to leave out
categorical: [] # columns that are categories although they look like numbers or dates
group: null # a column, such as a patient's number, whose values each stay within one split and one fold; it is not a feature
skip_unlabelled: false # leave out the rows whose target is missing
ids: auto # auto leaves out row numbers and other columns that only name their rows; keep makes them features, even if they recur
dates: auto # day_first or month_first, for a column that could be either; none looks for no dates
scaling: auto # auto standardises numbers and clips outlying values and rows; standard only standardises
test_path: null # a second file, to test on
test_fraction: null # the share that is held out for testing; null is 0.2, unless there is a test_path
preparation: auto # legacy reads, prepares and splits the data as runs of formats 1 and 2 did; auto is that only for them
