"""`tallow serve`: OpenAI's routes for a language model, and the Open Inference Protocol for any other."""
