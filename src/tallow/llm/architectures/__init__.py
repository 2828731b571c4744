"""One module for each family of models. `config.ARCHITECTURES` lists them."""
