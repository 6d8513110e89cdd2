"""Readers for matrices and tables of trials. `delimited` splits a file into rows, and `cells` parses them."""
