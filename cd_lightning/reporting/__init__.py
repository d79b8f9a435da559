"""A result on disk, in a plot, in TensorBoard and in the terminal."""
