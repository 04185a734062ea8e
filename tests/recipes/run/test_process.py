import csv
import warnings

from tests.recipes.runs import TEXT, train


def test_a_run_leaves_the_process_as_it_found_it(tmp_path, no_plot):
    (tmp_path / "a.csv").write_text(f'text\n"{TEXT * 30}"\n', encoding="utf-8")  # a cell past csv's own limit
    options = "--data", tmp_path / "a.csv"
    train(tmp_path, "--steps", 1, out="imports")
    with warnings.catch_warnings():
        warnings.resetwarnings()
        train(tmp_path, *options, "--stop-after", 1)
        assert len(train(tmp_path, *options)) == 4
        assert (warnings.filters, csv.field_size_limit()) == ([], 131072)
