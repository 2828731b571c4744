"""Importers of ATen's ops, by family. Each follows its op's schema."""
