"""The kernels for tile count, scatter and expand, and the code for a tile that they share."""
