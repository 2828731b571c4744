"""`tallow devices --test`: whether a GPU gives right answers and how fast, with nothing downloaded."""
