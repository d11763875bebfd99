"""One compile as the user's process sees it: options, the cache, tuning results and workers."""
