"""Makes .pt2 archives, and changes them as text. Only `saved` needs torch."""

import io
import json
import zipfile


def saved(module, *examples, open_axes=(0,), decomposed=False, **keywords):
    import torch

    shapes = torch.utils._pytree.tree_map(lambda x: dict.fromkeys(open_axes, torch.export.Dim.AUTO), examples)
    program = torch.export.export(module, examples, keywords, dynamic_shapes=shapes if open_axes else None)
    torch.export.save(program.run_decompositions() if decomposed else program, file := io.BytesIO())
    return file.getvalue()


def parts_of(archive):
    with zipfile.ZipFile(io.BytesIO(archive)) as opened:
        return {name.partition("/")[2]: opened.read(name) for name in opened.namelist()}


def zipped(parts, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as opened:
        for name, content in parts.items():
            opened.writestr(f"archive/{name}", content)
    return file.getvalue()


def edited(archive, change, part="models/model.json"):
    parts = parts_of(archive)
    change(content := json.loads(parts[part]))
    return zipped(parts | {part: json.dumps(content)})
