"""A trial: serve live traffic as the baseline and as ours by turns, and compare what its clients get."""
