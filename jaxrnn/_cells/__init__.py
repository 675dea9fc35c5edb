"""What a cell is, the named cells, and the program that the kernels run."""
