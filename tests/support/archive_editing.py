"""Reading and editing the members of one of our archives."""

import io
import json
import zipfile

import numpy as np


def read_members(path="model.zip"):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_members(members):
    with zipfile.ZipFile("model.zip", "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def edit_document(dotted_path, change):
    """Set the value at `dotted_path` in model.zip's document to `change`, or an array to `change(array)`."""
    members = read_members()
    node = document = json.loads(members["contents.json"])
    *parents, last_key = dotted_path.split(".")
    for key in parents:
        node = node[int(key) if isinstance(node, list) else key]
    if callable(change):
        name = node[last_key].get("$tensor", node[last_key])["$array"]
        np.save(encoded := io.BytesIO(), change(np.load(io.BytesIO(members[name]))))
        members[name] = encoded.getvalue()
    else:
        node[last_key] = change
    write_members(members | {"contents.json": json.dumps(document)})
