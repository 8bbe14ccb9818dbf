"""infercore against llama.cpp, on one machine."""
