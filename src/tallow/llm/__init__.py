"""Language models: `llm.load`."""
