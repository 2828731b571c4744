"""`tallow bench`: times a model on tallow and on other runtimes, each in a process of its own."""
