"""The attention, the matmuls and the sampler that have been timed on a GPU. Importing these modules imports Triton."""
