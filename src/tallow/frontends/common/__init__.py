"""What any front end needs beside its own table of importers.

A front end lists its nodes as `Step`s. They are imported into graphs, which end wherever a size or a branch
depends on data, with Python between them.
"""
