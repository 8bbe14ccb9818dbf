"""The prefix cache on disk: long prompts' caches, exported from the stages and imported after a restart."""
