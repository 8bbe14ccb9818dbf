"""The tuned path, for CUDA. On the CPU it runs only for tests."""
